//! Sentence embeddings from a BERT encoder, compiled once for any batch and length.
//!
//! ```sh
//! cargo run --release --example embed -- [--model NAME|FOLDER] [--device D] SENTENCE SENTENCE...
//! ```
//!
//! It prints the cosine of each pair of sentences.

#[path = "embed/hub.rs"]
mod hub;
#[path = "embed/wordpiece.rs"]
mod wordpiece;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sateen::files::{self, StoredArray};
use sateen::{Argument, Array, Attention, Axes, Compiler, DType, Device, Dim, Executable, Graph, Program, Tensor};

use crate::wordpiece::Tokenizer;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const USAGE: &str = "usage: embed [--model NAME|FOLDER] [--device D] SENTENCE SENTENCE...";
/// The length at which sentence-transformers cuts this model's input.
const MAX_TOKENS: usize = 256;

/// Builds the encoder, with an argument for each weight.
struct Bert<'a> {
    graph: Graph,
    weights: &'a BTreeMap<String, StoredArray>,
    layers: usize,
    heads: usize,
    epsilon: f64,
}

impl Bert<'_> {
    fn weight(&self, name: &str) -> Result<Tensor> {
        let stored = self.weights.get(name).with_context(|| format!("the model has no weight {name}"))?;
        Ok(self.graph.argument(Argument::new(DType::F32, stored.shape()).named(name).bound()))
    }

    fn linear(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight(&format!("{name}.weight"))?, self.weight(&format!("{name}.bias"))?);
        Ok(x.matmul(&weight.swap_axes(0, 1)) + bias)
    }

    fn norm(&self, name: &str, x: Tensor) -> Result<Tensor> {
        let [gain, bias] = ["weight", "bias"].map(|part| self.weight(&format!("{name}.LayerNorm.{part}")));
        Ok(x.layer_norm(&gain?, &bias?, self.epsilon))
    }

    fn layer(&self, name: &str, x: &Tensor, is_token: &Tensor) -> Result<Tensor> {
        let depth = x.dim(2).value()? / self.heads;
        let [queries, keys, values] = ["query", "key", "value"].map(|part| {
            let projected = self.linear(&format!("{name}.attention.self.{part}"), x)?;
            anyhow::Ok(projected.reshape((x.dim(0), x.dim(1), self.heads, depth)).swap_axes(1, 2))
        });
        let options = Attention::scaled((depth as f64).powf(-0.5)).masked(&is_token.unsqueeze(1).unsqueeze(1));
        let mixed = queries?.attention(&keys?, &values?, options).swap_axes(1, 2).reshape(x.shape());
        let attended = self.linear(&format!("{name}.attention.output.dense"), &mixed)?;
        let x = self.norm(&format!("{name}.attention.output"), x + attended)?;

        let hidden = self.linear(&format!("{name}.intermediate.dense"), &x)?.gelu();
        self.norm(&format!("{name}.output"), self.linear(&format!("{name}.output.dense"), &hidden)? + x)
    }

    /// From padded token ids and the sentences' lengths to the mean of each one's tokens, at unit length.
    fn program(&self) -> Result<Program> {
        let ids = self.graph.input("ids", DType::I64, [Dim::ANY, Dim::ANY]);
        let lengths = self.graph.input("lengths", DType::I64, (Dim::ANY, 1));
        let positions = self.graph.iota(DType::I64, [ids.dim(1)], 0);
        let is_token = positions.lt(&lengths);

        let table = |name| self.weight(&format!("embeddings.{name}_embeddings.weight"));
        let x = table("word")?.gather(0, &ids) + table("token_type")?.slice(0, ..1);
        let mut x = self.norm("embeddings", x + table("position")?.gather(0, &positions))?;
        for layer in 0..self.layers {
            x = self.layer(&format!("encoder.layer.{layer}"), &x, &is_token)?;
        }
        let mean = is_token.unsqueeze(-1).select(x, 0.0).sum(1) / lengths.convert(DType::F32);
        Ok(self.graph.finish([&mean * (&mean * &mean).sum(Axes::kept(-1)).rsqrt()])?)
    }
}

struct Encoder {
    tokenizer: Tokenizer,
    executable: Executable,
}

impl Encoder {
    fn load(folder: &Path, compiler: &Compiler, device: &Device) -> Result<Self> {
        let read =
            |file| std::fs::read_to_string(folder.join(file)).with_context(|| folder.join(file).display().to_string());
        let config: serde_json::Value = serde_json::from_str(&read("config.json")?).context("config.json")?;
        ensure!(config["model_type"] == "bert" && config["hidden_act"] == "gelu", "this is not a BERT model with GELU");
        let number =
            |key: &str| config[key].as_f64().filter(|&n| n > 0.0).with_context(|| format!("config.json has no {key}"));
        let weights = files::open_safetensors(folder.join("model.safetensors"))?;
        let bert = Bert {
            graph: Graph::new("embed"),
            weights: &weights,
            layers: number("num_hidden_layers")? as usize,
            heads: number("num_attention_heads")?.ceil() as usize,
            epsilon: number("layer_norm_eps")?,
        };
        let mut executable = compiler.compile(&bert.program()?, device)?;
        for name in executable.signature().arguments.clone().into_iter().filter_map(|argument| argument.name) {
            if let Some(stored) = weights.get(&name) {
                executable.bind(name.as_str(), &stored.load_as(DType::F32, device)?)?;
            }
        }
        Ok(Self { tokenizer: Tokenizer::new(&read("vocab.txt")?)?, executable })
    }

    fn embed(&self, sentences: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let mut tokens: Vec<_> =
            sentences.iter().map(|text| self.tokenizer.encode(text.as_ref(), MAX_TOKENS)).collect();
        let lengths: Vec<_> = tokens.iter().map(|ids| ids.len() as i64).collect();
        let longest = tokens.iter().map(Vec::len).max().unwrap_or(0);
        tokens.iter_mut().for_each(|ids| ids.resize(longest, 0));
        let device = self.executable.device();
        let ids = Array::from_slice(&tokens.concat(), &[tokens.len(), longest], device)?;
        let lengths = Array::from_slice(&lengths, &[tokens.len(), 1], device)?;
        let embeddings = self.executable.call(&[&ids, &lengths])?.remove(0);
        Ok(embeddings.to_vec()?.chunks(embeddings.shape()[1]).map(Vec::from).collect())
    }
}

/// The cosine of two unit vectors.
fn cosine(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn main() -> Result<()> {
    let (mut model, mut device, mut sentences) = (MODEL.to_owned(), None, Vec::new());
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    while let Some(word) = words.next() {
        match word.as_str() {
            "--model" => model = words.next().context(USAGE)?,
            "--device" => device = Some(sateen::open_device(&words.next().context(USAGE)?)?),
            "--" => sentences.extend(words.by_ref()),
            flag if flag.starts_with("--") => bail!(USAGE),
            _ => sentences.push(word),
        }
    }
    ensure!(sentences.len() >= 2, USAGE);
    let encoder = Encoder::load(&hub::folder(&model)?, &Compiler::new(), &device.unwrap_or_else(Device::best))?;
    let embeddings = encoder.embed(&sentences)?;
    for (i, a) in embeddings.iter().enumerate() {
        for (j, b) in embeddings.iter().enumerate().skip(i + 1) {
            writeln!(std::io::stdout(), "cosine {i} {j}: {:.6}", cosine(a, b))?;
        }
    }
    Ok(())
}

#[cfg(test)]
#[path = "embed/tests.rs"]
mod tests;
