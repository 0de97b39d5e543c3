//! BERT's uncased tokenizer: words and punctuation, each cut into the longest pieces that the vocabulary has.

use std::collections::HashMap;

use anyhow::{Context, Result};
use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

const LONGEST_WORD: usize = 100;

pub struct Tokenizer {
    ids: HashMap<String, i64>,
    unknown: i64,
    start: i64,
    end: i64,
}

/// Whether a character is a word by itself: punctuation, or a CJK ideograph.
fn stands_alone(c: char) -> bool {
    let is_ideograph = matches!(u32::from(c), 0x3400..=0x4dbf | 0x4e00..=0x9fff | 0xf900..=0xfaff | 0x20000..=0x2fa1f);
    is_ideograph || c.is_ascii_punctuation() || c.is_punctuation()
}

impl Tokenizer {
    /// `vocabulary` has a token on each line.
    pub fn new(vocabulary: &str) -> Result<Self> {
        let ids: HashMap<_, _> = vocabulary.lines().map(String::from).zip(0..).collect();
        let id = |token: &str| ids.get(token).copied().with_context(|| format!("the vocabulary has no {token}"));
        Ok(Self { unknown: id("[UNK]")?, start: id("[CLS]")?, end: id("[SEP]")?, ids })
    }

    /// At most `limit` tokens, those for the start and the end included.
    pub fn encode(&self, text: &str, limit: usize) -> Vec<i64> {
        let mut spaced = String::new();
        for c in text.chars().flat_map(char::to_lowercase).nfd() {
            match c {
                '\t' | '\n' | '\r' => spaced.push(' '),
                _ if c.is_other() || c.is_mark_nonspacing() || c == char::REPLACEMENT_CHARACTER => {}
                _ if stands_alone(c) => spaced.extend([' ', c, ' ']),
                _ => spaced.push(c),
            }
        }
        let pieces = spaced.split_whitespace().flat_map(|word| self.pieces(word).unwrap_or(vec![self.unknown]));
        [self.start].into_iter().chain(pieces.take(limit.saturating_sub(2))).chain([self.end]).collect()
    }

    fn pieces(&self, mut rest: &str) -> Option<Vec<i64>> {
        (rest.chars().count() <= LONGEST_WORD).then_some(())?;
        let mut pieces = Vec::new();
        while !rest.is_empty() {
            let prefix = if pieces.is_empty() { "" } else { "##" };
            let known = |end| Some((end, *self.ids.get(&format!("{prefix}{}", rest.get(..end)?))?));
            let (end, id) = (1..=rest.len()).rev().find_map(known)?;
            pieces.push(id);
            rest = &rest[end..];
        }
        Some(pieces)
    }
}
