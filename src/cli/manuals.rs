//! The commands that write what other programs need to know of this one's options.

use std::path::{Path, PathBuf};

use clap::{Args, Command};
use clap_complete::Shell;

use super::atomic_file::AtomicFile;
use super::failure::{Failure, Result};
use super::terminal;

const EXAMPLES: &str = "\
Save the script where the shell looks for it, and start a new shell:
  pewter completions bash > ~/.local/share/bash-completion/completions/pewter
  pewter completions fish > ~/.local/share/fish/vendor_completions.d/pewter.fish
  pewter completions zsh > ~/.local/share/zsh/site-functions/_pewter    # a folder in $fpath";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell to write it for
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut pewter: Command) -> Result {
        // Into memory, since the generator panics when a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut pewter, "pewter", &mut script);
        terminal::print(String::from_utf8_lossy(&script))
    }
}

const SOURCE: &str = concat!("pewter ", env!("CARGO_PKG_VERSION"));

#[derive(Args)]
pub struct Man {
    /// The folder to write to, such as ~/.local/share/man/man1
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
}

impl Man {
    pub fn run(self, pewter: Command) -> Result {
        std::fs::create_dir_all(&self.output).map_err(|error| {
            let folder = self.output.display();
            Failure::Failed(format!("cannot make the folder {folder}: {error}; name one that is writable"))
        })?;
        let mut pewter = pewter.disable_help_subcommand(true);
        // This gives each subcommand its full name.
        pewter.build();
        write_pages(&pewter, &self.output)
    }
}

fn write_pages(command: &Command, folder: &Path) -> Result {
    // An empty date would be left out, and the source would be read in its place.
    let page = clap_mangen::Man::new(command.clone()).date("\"\"").source(SOURCE).manual("Pewter Manual");
    let mut text = Vec::new();
    page.render(&mut text).expect("writing to memory cannot fail");
    AtomicFile::holding(&folder.join(page.get_filename()), &text)?.finish()?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}
