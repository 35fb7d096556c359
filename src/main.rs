//! The `pewter` command.

mod cli;

use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Instant;

use clap::{CommandFactory, Parser, Subcommand};

use crate::cli::failure::{Failure, Result};

const FIRST_COMMAND: &str = "\
Try this first; it downloads a small model (270 MB) that runs on any machine:
  pewter generate -m HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"";

/// The two options are in the usage line, so that the help fits a screen.
const USAGE: &str = "pewter [-h|--help] [-V|--version] [COMMAND]";
const HELP: &str = "{about}\n\n{usage-heading} {usage}\n\nCommands:\n{subcommands}{after-help}";

/// When the process began.
static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Runs language and image models on any GPU through Metal or Vulkan, or on the CPU
#[derive(Parser)]
#[command(name = "pewter", version, override_usage = USAGE, help_template = HELP, after_help = FIRST_COMMAND)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Stream a model's reply to a prompt
    Generate(cli::generate::Generate),
    /// Talk with a model in the terminal
    Chat(cli::chat::Chat),
    /// Serve the OpenAI and Anthropic APIs, and a web page
    Serve(cli::serve::Serve),
    /// Print a vector for each line of input
    Embed(cli::embed::Embed),
    /// Write down the speech in a recording, as text or subtitles
    Transcribe(cli::transcribe::Transcribe),
    /// Draw a picture from a prompt, or edit one
    Image(cli::image::Image),
    /// Enlarge a picture with Real-ESRGAN
    Upscale(cli::upscale::Upscale),
    /// Download a model, after checking that it can run
    Pull(cli::options::ModelArgument),
    /// List the models on disk
    List(cli::store::List),
    /// Show a model's architecture, sizes and memory needs
    Info(cli::info::Info),
    /// Remove a model that Pewter downloaded
    Rm(cli::options::ModelArgument),
    /// List the GPUs and the CPU
    Devices(cli::devices::Devices),
    /// Check each device, and a model, for a bug report
    Doctor(cli::doctor::Doctor),
    /// Measure a model's speed
    Bench(cli::bench::Bench),
    /// Check that replies stay right and memory level under load
    Stress(cli::stress::Stress),
    /// Measure how well a model predicts a text
    Perplexity(cli::perplexity::Perplexity),
    /// Print the token ids of a text or a conversation
    Tokenize(cli::tokenize::Tokenize),
    /// Write the logits of a list of tokens to a file
    Logits(cli::logits::Logits),
    /// Export precompiled GPU kernels
    #[command(subcommand)]
    Shaders(cli::shaders::Shaders),
    /// Print a shell's completion script
    Completions(cli::manuals::Completions),
    /// Write a man page for each command
    Man(cli::manuals::Man),
}

fn main() -> ExitCode {
    LazyLock::force(&STARTED);
    let Arguments { command } = Arguments::parse();
    // SAFETY: no other thread has started.
    unsafe { cli::process::prepare() };
    cli::terminal::show_warnings();
    cli::interrupt::exit_on_interrupt();
    let outcome = command.map_or_else(|| cli::terminal::print(Arguments::command().render_help()), run);
    let status = outcome.map_or_else(Failure::report, |()| 0);
    if pewter_runtime::is_compiling() {
        cli::process::exit_now(status);
    }
    status.into()
}

fn run(command: Command) -> Result {
    match command {
        Command::Generate(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Embed(command) => command.run(),
        Command::Transcribe(command) => command.run(),
        Command::Image(command) => command.run(),
        Command::Upscale(command) => command.run(),
        Command::Pull(model) => cli::store::pull(model),
        Command::List(command) => command.run(),
        Command::Info(command) => command.run(),
        Command::Rm(model) => cli::store::remove(model),
        Command::Devices(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Stress(command) => command.run(),
        Command::Perplexity(command) => command.run(),
        Command::Tokenize(command) => command.run(),
        Command::Logits(command) => command.run(),
        Command::Shaders(command) => command.run(),
        Command::Completions(command) => command.run(Arguments::command()),
        Command::Man(command) => command.run(Arguments::command()),
    }
}
