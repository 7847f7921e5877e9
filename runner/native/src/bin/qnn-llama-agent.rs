//! The program that `--engine adb` runs on a device. It talks on stdin and stdout.

fn main() -> std::io::Result<()> {
    qnn_llama::bindings::agent::serve()
}
