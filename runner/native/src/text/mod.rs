//! Between text and token ids. Mirrors qnn_llama/text/.

pub mod chat;
pub mod checks;
pub mod exact_json;
pub mod jinja;
pub mod messages;
mod python_calls;
pub mod python_json;
mod python_values;
pub mod reasoning;
pub mod schemas;
pub mod streaming;
pub mod token_trie;
pub mod tokenizer;
pub mod tool_calls;
pub mod vocabulary;

/// White space as Python's strip() has it, which includes four separators that Unicode's doesn't.
fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

pub fn lstrip(text: &str) -> &str {
    text.trim_start_matches(is_space)
}

pub fn rstrip(text: &str) -> &str {
    text.trim_end_matches(is_space)
}

/// For a pattern that is part of this program.
pub fn pattern(text: &str) -> regex::Regex {
    regex::Regex::new(text).expect("a valid pattern")
}
