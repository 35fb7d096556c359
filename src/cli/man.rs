use std::path::{Path, PathBuf};

use clap::{Args, Command};

use super::atomic_file::AtomicFile;
use super::failure::{Failure, Result};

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
    let mut file = AtomicFile::create(&folder.join(page.get_filename()))?;
    file.write(&text)?;
    file.finish()?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}
