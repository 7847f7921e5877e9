//! The command line. Options have the names that `qnn-llama run` gives them.

use std::path::PathBuf;

use lexopt::prelude::*;
use qnn_llama::sampling::options::parse_options;
use qnn_llama::{LoadOptions, Options, Result, SessionOptions, ensure, error};
use serde_json::{Map, Value};

use crate::inputs::{read_pair, read_schema, read_tools, user_path};

const VERSION: &str = concat!("qnn-chat ", env!("CARGO_PKG_VERSION"), "\n");
pub const HELP: &str = "\
Usage: qnn-chat PACK [PROMPT] [OPTIONS]

Answers a prompt on this device's NPU, or else its CPU. Without one: a chat, or the answer to what is piped in.
PACK is a folder that `qnn-llama pack --for app` made.

  --system TEXT             The system prompt
  --raw                     Continue the text, with no chat template
  --adapter NAME            One of the pack's adapters
  --image FILE              A JPEG, PNG or WebP image for the first message. May be repeated
  --template-arg KEY=JSON   A variable for the chat template. May be repeated
  --tools FILE              A JSON file of tools, in OpenAI's form
  --tool-choice CHOICE      auto, none, required, or the name of the tool to call
  --session FILE            Resume from this file, and save to it
  --overflow error|slide    When the context is full. A chat slides; one answer is an error
  --json                    Print each reply as a JSON object
  --chat                    Read a message from each line, even if the input is a pipe

  --max-new-tokens N        The longest reply
  --temperature X           0 always takes the likeliest token. By default the model's, or 0
  --top-k N, --top-p X, --min-p X, --seed N
  --repetition-penalty X, --frequency-penalty X, --presence-penalty X
  --logit-bias ID=X         Add to a token's logit. May be repeated
  --stop TEXT               End the reply at this text. May be repeated
  --schema FILE             A JSON schema that replies must follow
  --choice TEXT             One of the only replies allowed. Repeat it
  --regex PATTERN           A regular expression that replies must match
  --reasoning-budget N      Close the reasoning after this many tokens
  --logprobs N              With --json: each token's logprob, and this many others
  --keep-special-tokens     Print special tokens too
  --no-speculate            Verify no drafts. On an NPU the text is the same

  --kv-updater smart_mask|shift_pointer
  --soc CHIP                The chip, for a device that doesn't name it. cpu takes the CPU
  --no-allow-cpu            Fail if none of the pack's NPUs fits
  --threads N               For the CPU
  --library-folder DIR      Where ONNX Runtime and QNN are, if not beside this program or in ../lib
  --power MODE              QNN's performance mode during a reply, such as balanced. By default burst
  --provider-option KEY=X   For ONNX Runtime's QNN plugin. May be repeated
  --self-test               Print a page on how the pack fares on this device
  --no-verify               Skip the checksums of the pack's files
  --help, --version
";

#[derive(Default)]
pub struct Arguments {
    pub pack: PathBuf,
    pub prompt: Option<String>,
    pub load: LoadOptions,
    pub session: SessionOptions,
    pub overflow_given: bool,
    /// A reply's options by name, since /set changes them so.
    pub reply: Map<String, Value>,
    pub file: Option<PathBuf>,
    /// For the next message.
    pub images: Vec<PathBuf>,
    pub raw: bool,
    pub json: bool,
    pub chat: bool,
    pub self_test: bool,
}

pub enum Command {
    Run(Box<Arguments>),
    Print(String),
}

pub fn parse() -> Result<Command> {
    let mut arguments = Arguments::default();
    let [mut load, mut session, mut reply]: [Map<String, Value>; 3] = Default::default();
    let (mut parser, mut pack) = (lexopt::Parser::from_env(), None);
    while let Some(argument) = parser.next().map_err(mistake)? {
        let option = match argument {
            Short('h') | Long("help") => return Ok(Command::Print(HELP.into())),
            Long("version") => return Ok(Command::Print(VERSION.into())),
            Long(option) => option.to_owned(),
            Value(folder) if pack.is_none() => {
                pack = Some(folder);
                continue;
            }
            Value(prompt) if arguments.prompt.is_none() => {
                arguments.prompt = Some(prompt.string().map_err(mistake)?);
                continue;
            }
            other => return Err(mistake(other.unexpected())),
        };
        let name = option.trim_start_matches("no-").replace('-', "_");
        let mut text = || parser.value().and_then(|value| value.string()).map_err(mistake);
        match option.as_str() {
            "raw" => arguments.raw = true,
            "json" => arguments.json = true,
            "chat" => arguments.chat = true,
            "session" => arguments.file = Some(text()?.into()),
            "self-test" => arguments.self_test = true,
            "provider-option" => {
                let pair = text()?;
                let (key, value) = pair
                    .split_once('=')
                    .ok_or_else(|| mistake("--provider-option takes KEY=VALUE".into()))?;
                load.entry("provider_options").or_insert(Value::Null)[key] = value.into();
            }
            "kv-updater" | "soc" | "library-folder" | "power" => load.extend([(name, text()?.into())]),
            "no-verify" | "no-allow-cpu" => load.extend([(name, false.into())]),
            "threads" => load.extend([(name, number(&option, &text()?)?)]),
            "system" | "overflow" | "adapter" => session.extend([(name, text()?.into())]),
            "template-arg" | "logit-bias" => {
                let (key, value) = read_pair(&option, &text()?)?;
                reply.entry(name.replace("arg", "args")).or_insert(Value::Null)[key] = value;
            }
            "speculate" | "no-speculate" => reply.extend([(name, (option == "speculate").into())]),
            "keep-special-tokens" => reply.extend([("skip_special_tokens".into(), false.into())]),
            "max-new-tokens" | "temperature" | "top-k" | "top-p" | "min-p" | "seed"
            | "repetition-penalty" | "frequency-penalty" | "presence-penalty" | "reasoning-budget"
            | "logprobs" => {
                reply.extend([(name, number(&option, &text()?)?)]);
            }
            "stop" | "choice" => {
                let list = reply.entry(name).or_insert(Value::Array(Vec::new()));
                list.as_array_mut().expect("a list").push(text()?.into());
            }
            "regex" | "tool-choice" => reply.extend([(name, text()?.into())]),
            "schema" => reply.extend([("json_schema".into(), read_schema(&text()?)?)]),
            "tools" => reply.extend([(name, read_tools(&text()?)?)]),
            "image" => arguments.images.push(user_path(&text()?)),
            _ => return Err(mistake(lexopt::Error::UnexpectedOption(format!("--{option}")))),
        }
    }
    arguments.pack = pack.ok_or_else(|| mistake("Name the pack's folder".into()))?.into();
    arguments.overflow_given = session.contains_key("overflow");
    arguments.load = parse_options(&Value::from(load).to_string())?;
    arguments.session = parse_options(&Value::from(session).to_string())?;
    let options = reply_options(&reply)?;
    let for_template = arguments.session.system.is_some()
        || options.tools.len() + options.template_args.len() + arguments.images.len() > 0;
    ensure!(
        !(arguments.raw && for_template),
        Usage,
        "--raw has no chat template, which --system, --image, --tools and --template-arg need. Leave one of them out."
    );
    let loses_logprobs = options.logprobs.is_some() && !arguments.json;
    ensure!(!loses_logprobs, Usage, "Only --json prints logprobs. Add it, or leave out --logprobs.");
    let for_replies = arguments.prompt.is_some()
        || arguments.chat
        || !reply.is_empty()
        || arguments.session.adapter.is_some();
    ensure!(
        !(arguments.self_test && for_replies),
        Usage,
        "--self-test runs a stored text. Give it only options for loading."
    );
    let ignores_prompt = arguments.chat && arguments.prompt.is_some();
    ensure!(!ignores_prompt, Usage, "--chat reads its messages. Leave out the prompt.");
    reply.shift_remove("template_args"); // they are the session's
    (arguments.session.template_args, arguments.reply) = (options.template_args, reply);
    Ok(Command::Run(arguments.into()))
}

fn mistake(cause: lexopt::Error) -> qnn_llama::Error {
    error!(Usage, "{cause}. `qnn-chat --help` lists the options.")
}

fn number(option: &str, text: &str) -> Result<Value> {
    let whole = text.parse::<u64>().map(Value::from).or(text.parse::<i64>().map(Value::from)).ok();
    let any = whole.or_else(|| text.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from));
    any.ok_or_else(|| error!(Usage, "--{option} can't be {text:?}. Give a number."))
}

pub fn reply_options(given: &Map<String, Value>) -> Result<Options> {
    let options: Options = parse_options(&Value::from(given.clone()).to_string())?;
    options.check().map(|()| options)
}
