use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Once, mpsc};
use std::time::Duration;

use clap::Args;
use pewter_engine::store::Parts;
use pewter_engine::{LoadOptions, ModelKind, Speculation, identify};
use pewter_server::{Config, Error, Model, Server};

use super::embed::PoolingOption;
use super::failure::{Failure, Result, refuse_if};
use super::options::{self, ImageNetworks, WriterOptions};
use super::{interrupt, terminal};

/// How many lines may wait for a slow reader of the log.
const LOG_LINES: usize = 4096;
/// How long a server that has stopped waits for that reader.
const LOG_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(help_template = options::short_help(&[]))]
pub struct Serve {
    /// A model, as M or ALIAS=M; may be repeated
    #[arg(short, long, value_name = "M", env = "PEWTER_MODEL", hide_env = true, required = true)]
    model: Vec<OsString>,
    /// The address to listen on
    #[arg(long, default_value_t = Config::default().host)]
    host: String,
    /// 0 picks a free port
    #[arg(long, default_value_t = Config::default().port)]
    port: u16,
    /// Require this key [or set PEWTER_API_KEY]
    #[arg(long, value_name = "KEY", env = "PEWTER_API_KEY", hide_env = true)]
    api_key: Option<String>,
    /// Let this origin's web pages call; may be repeated, or *
    #[arg(long, value_name = "URL")]
    allow_origin: Vec<String>,
    /// Answer to this host name too; may be repeated, or *
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Replies that each model writes at once
    #[arg(long, value_name = "N", default_value_t = Config::default().parallel)]
    parallel: NonZeroUsize,
    /// Replies that may wait for each model
    #[arg(long, value_name = "N", default_value_t = Config::default().queue)]
    max_queue: usize,
    /// Unload a model unused for this long, such as 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    idle_unload: Option<Duration>,
    #[command(flatten)]
    options: WriterOptions,
    #[command(flatten)]
    networks: ImageNetworks,
    #[command(flatten)]
    pooling: PoolingOption,
}

impl Serve {
    pub fn run(self) -> Result {
        let text = self.options.text.options();
        refuse_if(
            self.model.len() > 1 && (text.tokenizer.is_some() || text.chat_template.is_some()),
            "--tokenizer and --chat-template belong to one model; serve that model alone",
        )?;
        refuse_if(
            self.model.len() > 1 && self.options.run.load_options(None).mmproj.is_some(),
            "--mmproj belongs to one model; serve that model alone, or put the file beside it",
        )?;
        let load = LoadOptions { pooling: self.pooling.pooling, ..self.options.load_options()? };
        let parts = self.networks.fetch(text.tokenizer.clone())?;
        let fetch = |argument: &OsString| {
            let (name, model) = name_and_model(argument)?;
            let path = options::fetch(model, Parts::All)?;
            let (load, text, parts) = (load.clone(), text.clone(), parts.clone());
            Ok((Model { name, path, load, text, parts }, PathBuf::from(model)))
        };
        let (mut models, given): (Vec<_>, Vec<_>) = self.model.iter().map(fetch).collect::<Result<_>>()?;
        check_owners(&models)?;
        // The server gets the names, since `rm` and `pull` may move the files between two loads.
        for (index, (model, given)) in models.iter_mut().zip(given).enumerate() {
            model.path = given;
            model.parts.text_encoder = self.networks.text_encoder.clone().map(PathBuf::from);
            model.parts.vae = self.networks.vae.clone().map(PathBuf::from);
            if let Some(draft) = &self.options.draft {
                model.load.speculation =
                    if index == 0 { Speculation::Draft(draft.into()) } else { Speculation::Off };
            }
        }
        let (log, lines) = mpsc::sync_channel::<String>(LOG_LINES);
        let (logging, logged) = mpsc::channel::<()>();
        let write_log = move || {
            lines.iter().for_each(|line| terminal::note(&line));
            drop(logging);
        };
        std::thread::Builder::new().spawn(write_log).map_err(|cause| failure(Error::System(cause)))?;
        let server = Server::open(&Config {
            models,
            host: self.host,
            port: self.port,
            api_key: self.api_key,
            allowed_origins: self.allow_origin,
            allowed_hosts: self.allow_host,
            parallel: self.parallel,
            queue: self.max_queue,
            idle_unload: self.idle_unload,
            log: Some(log),
            ..Config::default()
        })
        .map_err(failure)?;
        server.stop_on_terminate().map_err(failure)?;
        let (stopper, told) = (server.stopper(), Once::new());
        let stop = move || {
            stopper.stop();
            told.call_once(|| terminal::note("Stopping when the replies are done; Ctrl-C again cuts them"));
        };
        interrupt::postpone(stop, || {
            for (name, device) in server.devices() {
                terminal::note(&format!("Running {name} on {device}"));
            }
            terminal::note(&format!("Listening on http://{}", server.address()));
            server.run();
            let _ = logged.recv_timeout(LOG_PATIENCE);
        });
        Ok(())
    }
}

fn failure(error: Error) -> Failure {
    match error {
        Error::Config(message) => Failure::Usage(message),
        error => Failure::Failed(error.to_string()),
    }
}

/// Each file that an option names must have a model that takes it. All of `models` have the same options.
fn check_owners(models: &[Model]) -> Result {
    let Some(Model { load, text, parts, .. }) = models.first() else { return Ok(()) };
    // One that cannot be read is reported when it is loaded, by its name.
    let Some(kinds) = models.iter().map(|model| identify(&model.path).ok()).collect::<Option<Vec<_>>>()
    else {
        return Ok(());
    };
    let generators = kinds.iter().filter(|&&kind| kind == ModelKind::Generator).count();
    if generators != 1 && (parts.text_encoder.is_some() || parts.vae.is_some() || parts.variant.is_some()) {
        return Err(Failure::Usage(format!(
            "--text-encoder, --vae and --variant belong to one image model, but -m names {generators}; serve exactly one, or leave them out"
        )));
    }
    let has_draft = matches!(load.speculation, Speculation::Draft(_));
    refuse_if(
        generators == models.len() && (text.chat_template.is_some() || load.mmproj.is_some() || has_draft),
        "--chat-template, --mmproj and --draft belong to a language model; leave them out",
    )?;
    refuse_if(
        has_draft && kinds[0] == ModelKind::Generator,
        "--draft is for the first -m; name the language model first",
    )?;
    Ok(())
}

/// A model on disk is called by its file's name, so that clients learn nothing of the folders around it.
fn name_and_model(argument: &OsStr) -> Result<(String, &OsStr)> {
    if let Some(name) = options::file_name(Path::new(argument)) {
        let is_format =
            |end: &str| ["gguf", "safetensors"].iter().any(|format| end.eq_ignore_ascii_case(format));
        let stem = name.rsplit_once('.').filter(|(_, end)| is_format(end)).map_or(&*name, |(stem, _)| stem);
        return Ok((stem.into(), argument));
    }
    match argument.to_str().and_then(|text| text.split_once('=')) {
        Some(("", _) | (_, "")) => {
            Err(Failure::Usage(format!("-m {} lacks an alias or a model; write ALIAS=M", argument.display())))
        }
        Some((alias, model)) => Ok((alias.into(), model.as_ref())),
        None => Ok((argument.to_string_lossy().into(), argument)),
    }
}

fn duration(text: &str) -> std::result::Result<Duration, &'static str> {
    let units = [("s", 1.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds =
        units.into_iter().find_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    seconds
        .filter(|&seconds| seconds > 0.0)
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("write a time above zero, such as 90s, 5m or 2h")
}
