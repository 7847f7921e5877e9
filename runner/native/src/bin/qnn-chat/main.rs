//! qnn-chat: `qnn-llama run` for a device with no Python. Replies go to stdout, and everything else to stderr.

mod arguments;
mod chat;
mod images;
mod inputs;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use arguments::{Arguments, Command};
use chat::Chat;
use inputs::read_text;
use qnn_llama::bindings::requests::RUNTIME;
use qnn_llama::files::saved;
use qnn_llama::session::{FinishReason, Overflow};
use qnn_llama::text::messages::message;
use qnn_llama::{Model, Result, ensure, error, os};

fn main() -> ExitCode {
    // SAFETY: this restores the default, by which a closed pipe ends the program quietly.
    #[cfg(unix)]
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL)
    };
    let outcome = arguments::parse().and_then(|command| match command {
        Command::Run(arguments) if arguments.self_test => self_test(*arguments),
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

fn results() -> Result<Box<dyn Write + Send>> {
    os::take_stdout().map_err(|cause| error!(Usage, "There is no standard output: {cause}."))
}

fn self_test(arguments: Arguments) -> Result<ExitCode> {
    let mut output = results()?;
    let answer = RUNTIME.self_test(&[arguments.pack], arguments.load);
    let text = if arguments.json {
        format!("{answer}\n")
    } else {
        answer["page"].as_str().unwrap_or_default().into()
    };
    let written = output.write_all(text.as_bytes()).is_ok();
    Ok(if written && answer["passed"] == true { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(mut arguments: Arguments) -> Result<ExitCode> {
    // All that can be checked comes before the model loads, which can take a while.
    arguments.file.as_deref().map_or(Ok(()), saved::check_writable)?;
    arguments.images.iter().try_for_each(|path| images::check(path))?;
    let mut prompt = arguments.prompt.take();
    if prompt.is_none() && !arguments.chat && !io::stdin().is_terminal() {
        let piped = read_text(io::stdin(), "The piped prompt")?;
        let text = if arguments.raw { piped.strip_suffix('\n').unwrap_or(&piped) } else { piped.trim_end() };
        prompt = Some(text.into());
    }
    let empty =
        prompt.as_deref().is_some_and(|text| if arguments.raw { text } else { text.trim() }.is_empty());
    ensure!(!empty, Usage, "The prompt is empty. Give one as an argument, or pipe one in.");
    if prompt.is_none() && !arguments.overflow_given {
        arguments.session.overflow = Overflow::Slide;
    }

    let (on_terminal, output) = (io::stdout().is_terminal(), results()?);
    let mut session = Model::load(&arguments.pack, &arguments.load)?.session(arguments.session.clone())?;
    if let Some(file) = arguments.file.as_deref().filter(|file| file.exists()) {
        session.restore(file)?;
        let system = arguments.session.system.as_ref().map(|text| message("system", text));
        let (agrees, name) =
            (system.is_none_or(|own| session.state().messages.contains(&own)), file.display());
        ensure!(agrees, Usage, "{name} has another system prompt. Leave out --system, or start anew.");
    }
    chat::handle_interrupts()?;
    let mut chat = Chat { session, arguments, output, on_terminal };
    match prompt {
        Some(prompt) if chat.ask(&prompt)? == FinishReason::Cancelled => return Ok(130.into()),
        Some(_) => {}
        None => chat.interact(inputs::lines()),
    }
    Ok(ExitCode::SUCCESS)
}
