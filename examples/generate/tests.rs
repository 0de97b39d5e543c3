//! The generator against `expected.txt`, which the transformers library computed.

use std::sync::atomic::{AtomicBool, Ordering};

use sateen::{Cache, Program};

use super::*;

fn expected(key: &str) -> &'static str {
    let mut lines = include_str!("expected.txt").lines();
    lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(": ")).unwrap_or_else(|| panic!("no {key}"))
}

fn expected_ids(key: &str) -> Vec<i64> {
    expected(key).split(' ').map(|id| id.parse().unwrap()).collect()
}

#[test]
fn one_compile_gives_the_greedy_tokens_after_any_prompt() -> Result<()> {
    let has_compiled = AtomicBool::new(false);
    let backend = move |program: &Program, device: &Device| {
        assert!(!has_compiled.swap(true, Ordering::Relaxed), "it compiled again");
        Compiler::new().with_cache(Cache::in_memory()).compile(program, device)
    };
    let generator = Generator::load(MODEL, Arc::new(backend), Device::cpu())?;
    for number in 0..2 {
        let tokens: Vec<_> =
            generator.tokens(expected(&format!("prompt {number}")))?.take(32).collect::<Result<_>>()?;
        assert_eq!(tokens, expected_ids(&format!("continuation {number}")));
    }
    assert!(generator.tokens("").is_err() && generator.tokens(&" a".repeat(1025)).is_err());
    // A prompt that fills the cache has room for no token after the first.
    assert_eq!(generator.tokens(&" a".repeat(1024))?.collect::<Result<Vec<_>>>()?.len(), 1);
    Ok(())
}

#[test]
fn the_tokenizer_agrees_on_spaces_contractions_and_other_scripts() -> Result<()> {
    let model = Model::open(&hub::folder(MODEL, &FILES)?, &Device::cpu())?;
    let tokenizer = Tokenizer::new(&model.text("vocab.json")?, &model.text("merges.txt")?)?;
    let text: String = serde_json::from_str(expected("text"))?;
    let ids = tokenizer.encode(&text)?;
    assert_eq!(ids, expected_ids("ids"));
    assert_eq!(ids.iter().flat_map(|&id| tokenizer.decode(id)).copied().collect::<Vec<_>>(), text.as_bytes());
    Ok(())
}
