//! Pictures and recordings from files.

use std::fs::File;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use pewter_engine::{Attachment, MediaKind};
use pewter_media::picture::Raster;

use super::failure::Result;
use super::input;

/// So that a film or a model, named by mistake, is not read into memory.
const MAX_BYTES: u64 = 128 << 20;
const OPTIONS: [(MediaKind, &str); 2] = [
    (MediaKind::Picture, "A picture for the model to see; may be repeated"),
    (MediaKind::Sound, "A recording for the model to hear; may be repeated"),
];

/// `--image` and `--audio`, in the order in which they were given, which a derived parser would lose.
pub struct MediaFiles(Vec<(MediaKind, PathBuf)>);

impl MediaFiles {
    pub fn read(&self) -> Result<Vec<Attachment>> {
        self.0.iter().map(|(kind, path)| read(*kind, path)).collect()
    }
}

impl Args for MediaFiles {
    fn augment_args(command: Command) -> Command {
        command.args(OPTIONS.map(|(kind, help)| {
            let option = Arg::new(kind.part_type()).long(kind.part_type()).value_name("FILE").help(help);
            option.value_parser(value_parser!(PathBuf)).action(ArgAction::Append)
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for MediaFiles {
    fn from_arg_matches(matches: &ArgMatches) -> std::result::Result<Self, clap::Error> {
        let mut files = Vec::new();
        for (kind, _) in OPTIONS {
            let places = matches.indices_of(kind.part_type()).into_iter().flatten();
            let paths = matches.get_many::<PathBuf>(kind.part_type()).into_iter().flatten();
            files.extend(places.zip(paths).map(|(place, path)| (place, (kind, path.clone()))));
        }
        files.sort_by_key(|&(place, _)| place);
        Ok(Self(files.into_iter().map(|(_, file)| file).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> std::result::Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|files| *self = files)
    }
}

pub fn read(kind: MediaKind, path: &Path) -> Result<Attachment> {
    let name = path.display().to_string();
    let bytes = input::bytes_up_to(&name, File::open(path), MAX_BYTES)?;
    Ok(Attachment { kind, name, bytes: bytes.into() })
}

pub fn read_raster(path: &Path) -> Result<Raster> {
    let file = read(MediaKind::Picture, path)?;
    Ok(Raster::decode(&file.name, &file.bytes)?)
}
