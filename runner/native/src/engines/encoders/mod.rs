//! Graphs that keep no cache.

mod images;
mod texts;
