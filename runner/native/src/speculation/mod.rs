//! Guesses the next tokens, for one call of the model to verify. Mirrors runner/speculation/.

pub mod draft_model;
pub mod drafts;
