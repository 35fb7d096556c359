//! A command with a line editor, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::null_mut;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);
/// The editor asks for pastes to be marked as it starts to read, and takes that back when it has a line.
pub const EDITING: &str = "\x1b[?2004h";
pub const ENTERED: &str = "\x1b[?2004l";
pub const CTRL_C: &str = "\x03";

pub struct Terminal {
    child: Child,
    keys: File,
    screen: Receiver<Vec<u8>>,
    pub unread: String,
}

impl Terminal {
    /// Returns at the first prompt.
    pub fn start(mut command: Command) -> Self {
        let (mut keys, mut device) = (0, 0);
        let mut size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: `openpty` accepts null for the name and the settings, and on success gives two new
        // descriptors that nothing else owns.
        let (keys, device) = unsafe {
            assert_eq!(libc::openpty(&mut keys, &mut device, null_mut(), null_mut(), &raw mut size), 0);
            (File::from_raw_fd(keys), OwnedFd::from_raw_fd(device))
        };
        command.env("TERM", "xterm").env("NO_COLOR", "1");
        command.stdin(device.try_clone().unwrap()).stdout(device.try_clone().unwrap()).stderr(device);
        // SAFETY: both are plain system calls, which may be made between fork and exec. They make the terminal
        // the child's own, so that Ctrl-C signals it and nothing else.
        unsafe {
            command.pre_exec(|| match libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY as _, 0) == 0 {
                true => Ok(()),
                false => Err(std::io::Error::last_os_error()),
            });
        }
        let ((sender, screen), mut output) = (mpsc::channel(), keys.try_clone().unwrap());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut bytes)
                && sender.send(bytes[..len].to_vec()).is_ok()
            {}
        });
        let mut terminal = Self { child: command.spawn().unwrap(), keys, screen, unread: String::new() };
        terminal.expect(EDITING);
        terminal
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// What is shown up to the next `text`, if that comes in time.
    pub fn wait_for(&mut self, text: &str, time: Duration) -> Option<String> {
        let deadline = Instant::now() + time;
        loop {
            if let Some(start) = self.unread.find(text) {
                return Some(self.unread.drain(..start + text.len()).collect());
            }
            let bytes = self.screen.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()?;
            self.unread += &String::from_utf8_lossy(&bytes);
        }
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let shown = self.wait_for(text, PATIENCE);
        assert!(shown.is_some(), "{text:?} is not in {:?}", self.unread);
        shown.unwrap()
    }

    /// Presses keys that end an entry, and returns what is shown up to the next prompt.
    #[track_caller]
    pub fn enter(&mut self, keys: &str) -> String {
        self.press(keys);
        self.expect(EDITING)
    }

    pub fn leave(mut self) {
        self.press("\x04");
        self.expect(ENTERED);
        assert_eq!(self.child.wait().unwrap().code(), Some(0));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
