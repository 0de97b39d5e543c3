//! Finds a model's files in a folder, or fetches them from the Hugging Face hub with `curl`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// `model` itself if it is a folder, and otherwise one in the user's cache that holds the model of that name.
pub fn folder(model: &str, files: &[&str]) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_word = |part: &str| part.starts_with(|c: char| c.is_ascii_alphanumeric());
    ensure!(model.split('/').all(is_word), "{model} is neither a folder nor a model's name");
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache.context("there is no home folder to download to")?.join("sateen-models").join(model);
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    for file in files.iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{hub}/{model}/resolve/main/{file}");
        eprintln!("downloading {url} to {}", folder.display());
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let partial = tempfile::NamedTempFile::new_in(&folder)?;
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--silent", "--show-error", "--retry", "3", "--output"]);
        let status = curl.arg(partial.path()).args(["--url", &url]).status().context("cannot run curl")?;
        ensure!(status.success(), "cannot download {url}; --model also takes a folder with {}", files.join(", "));
        partial.persist(folder.join(file))?;
    }
    Ok(folder)
}
