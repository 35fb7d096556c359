use clap::Args;
use pewter_engine::store;

use super::failure::Result;
use super::options::ModelArgument;
use super::{progress, terminal};

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    model: ModelArgument,
}

impl Pull {
    pub fn run(self) -> Result {
        let name = self.model.named_or_default()?;
        let path = store::pull(&name, &mut progress::download(&name))?;
        terminal::print_line(path.display())
    }
}
