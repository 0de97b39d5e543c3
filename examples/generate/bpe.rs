//! GPT-2's tokenizer: text is cut into words, and each word's bytes are joined pair by pair, the commonest pair first.

use std::collections::HashMap;

use anyhow::{Context, Result};
use unicode_categories::UnicodeCategories;

pub struct Tokenizer {
    ids: HashMap<Vec<u8>, i64>,
    tokens: HashMap<i64, Vec<u8>>,
    /// The pairs that may be joined, each with its place in the order.
    ranks: HashMap<[Vec<u8>; 2], usize>,
}

/// The byte behind each character of the model's files, which spell unprintable bytes as characters from U+0100 on.
fn alphabet() -> HashMap<char, u8> {
    let (plain, moved): (Vec<u8>, Vec<u8>) = (0..=255).partition(|byte| matches!(byte, 33..=126 | 161..=172 | 174..));
    plain.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(moved)).collect()
}

/// The length of the first word: a contraction, white space, or characters of one kind after at most one space.
fn word_length(text: &str) -> usize {
    if let Some(ending) = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"].iter().find(|&ending| text.starts_with(ending))
    {
        return ending.len();
    }
    let kind = |c: char| (c.is_whitespace(), c.is_letter(), c.is_number());
    let body = text.strip_prefix(' ').filter(|rest| rest.starts_with(|c: char| !c.is_whitespace())).unwrap_or(text);
    let Some(first) = body.chars().next() else { return 0 };
    let run = &body[..body.find(|c| kind(c) != kind(first)).unwrap_or(body.len())];
    match run.char_indices().next_back() {
        // The last of several spaces goes with the next word.
        Some((last @ 1.., _)) if first.is_whitespace() && run.len() < body.len() => last,
        _ => text.len() - body.len() + run.len(),
    }
}

impl Tokenizer {
    /// Reads the contents of `vocab.json` and `merges.txt`.
    pub fn new(vocabulary: &str, merges: &str) -> Result<Self> {
        let alphabet = alphabet();
        let bytes = |spelling: &str| spelling.chars().filter_map(|c| alphabet.get(&c).copied()).collect::<Vec<_>>();
        let vocabulary: HashMap<String, i64> = serde_json::from_str(vocabulary).context("vocab.json")?;
        let ids: HashMap<_, _> = vocabulary.iter().map(|(spelling, &id)| (bytes(spelling), id)).collect();
        let pairs = merges.lines().filter(|line| !line.starts_with("#version")).filter_map(|line| line.split_once(' '));
        Ok(Self {
            tokens: ids.iter().map(|(token, &id)| (id, token.clone())).collect(),
            ranks: pairs.map(|(left, right)| [bytes(left), bytes(right)]).zip(0..).collect(),
            ids,
        })
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<i64>> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let word;
            (word, text) = text.split_at(word_length(text));
            let mut pieces: Vec<_> = word.bytes().map(|byte| vec![byte]).collect();
            while let Some(at) = self.commonest_pair(&pieces) {
                let right = pieces.remove(at + 1);
                pieces[at].extend(right);
            }
            for piece in pieces {
                ids.push(*self.ids.get(&piece).with_context(|| format!("the vocabulary cannot spell {word:?}"))?);
            }
        }
        Ok(ids)
    }

    fn commonest_pair(&self, pieces: &[Vec<u8>]) -> Option<usize> {
        let ranks = pieces.array_windows().enumerate().filter_map(|(at, pair)| Some((self.ranks.get(pair)?, at)));
        ranks.min().map(|(_, at)| at)
    }

    /// A token's bytes, which may be part of a character.
    pub fn decode(&self, id: i64) -> &[u8] {
        self.tokens.get(&id).map_or(&[], Vec::as_slice)
    }
}
