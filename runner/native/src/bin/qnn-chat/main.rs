//! qnn-chat: `qnn-llama run` for a device with no Python. Replies go to stdout, and everything else to stderr.

mod arguments;
mod chat;
mod inputs;
mod photo;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use arguments::{Arguments, Command};
use chat::Chat;
use inputs::read_text;
use qnn_llama::bindings::agent;
use qnn_llama::files::saved;
use qnn_llama::session::{FinishReason, Overflow};
use qnn_llama::text::messages::message;
use qnn_llama::{Model, Result, ensure, error};

fn main() -> ExitCode {
    // SAFETY: this restores the default, by which a closed pipe ends the program quietly.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let outcome = arguments::parse().and_then(|command| match command {
        Command::Run(arguments) => run(*arguments),
        Command::Print(text) => {
            print!("{text}");
            Ok(ExitCode::SUCCESS)
        }
    });
    outcome.unwrap_or_else(|error| {
        chat::note(&format!("error: {error}"));
        ExitCode::FAILURE
    })
}

fn run(mut arguments: Arguments) -> Result<ExitCode> {
    // All that can be checked comes before the model loads, which can take a while.
    arguments.file.as_deref().map_or(Ok(()), saved::check_writable)?;
    arguments.images.iter().try_for_each(|path| photo::check(path))?;
    let mut prompt = arguments.prompt.take();
    if prompt.is_none() && !arguments.chat && !io::stdin().is_terminal() {
        let piped = read_text(io::stdin(), "The piped prompt")?;
        prompt = Some(
            if arguments.raw { piped.strip_suffix('\n').unwrap_or(&piped) } else { piped.trim_end() }.into(),
        );
    }
    let empty = |prompt: &String| if arguments.raw { prompt.is_empty() } else { prompt.trim().is_empty() };
    ensure!(
        !prompt.as_ref().is_some_and(empty),
        Usage,
        "The prompt is empty. Give one as an argument, or pipe one in."
    );
    if prompt.is_none() && !arguments.overflow_given {
        arguments.session.overflow = Overflow::Slide;
    }

    let output =
        agent::take_stdout().map_err(|cause| error!(Usage, "There is no standard output: {cause}."))?;
    let mut session = Model::load(&arguments.pack, &arguments.load)?.session(arguments.session.clone())?;
    if let Some(file) = arguments.file.as_deref().filter(|file| file.exists()) {
        session.restore(file)?;
        ensure!(
            arguments
                .session
                .system
                .as_ref()
                .is_none_or(|text| session.state().messages.contains(&message("system", text))),
            Usage,
            "{} has another system prompt. Leave out --system, or start anew.",
            file.display()
        );
    }
    chat::handle_interrupts()?;
    let mut chat = Chat { session, arguments, output };
    match prompt {
        Some(prompt) if chat.ask(&prompt)? == FinishReason::Cancelled => return Ok(130.into()),
        Some(_) => {}
        None => chat.interact(),
    }
    Ok(ExitCode::SUCCESS)
}
