use clap::{Args, Command};
use clap_complete::Shell;

use super::failure::Result;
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
