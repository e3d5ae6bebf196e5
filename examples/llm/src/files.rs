//! The model's files: where they come from, and what `config.json` says.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";

const OWNER: &str = "HuggingFaceTB";
const NAME: &str = "SmolLM2-135M-Instruct";

/// Returns the default model's folder in the Hugging Face cache, downloading what it lacks.
pub fn download() -> Result<PathBuf> {
    let repository = hf_hub::HFClientSync::new()?.model(OWNER, NAME);
    let mut path = PathBuf::new();
    for file in [CONFIG, TOKENIZER, WEIGHTS] {
        let request = || repository.download_file().filename(file);
        path = request().local_files_only(true).send().or_else(|_| {
            eprintln!("downloading {OWNER}/{NAME}/{file}");
            request().send().with_context(|| {
                format!("cannot download {file} of {OWNER}/{NAME}; --model DIR uses a local copy")
            })
        })?;
    }
    path.pop();
    Ok(path)
}

/// The shape of a Llama-style model.
#[derive(Clone, Deserialize)]
pub struct Config {
    #[serde(rename = "num_hidden_layers")]
    pub layers: usize,
    #[serde(rename = "num_attention_heads")]
    pub query_heads: usize,
    #[serde(rename = "num_key_value_heads")]
    pub kv_heads: usize,
    #[serde(rename = "max_position_embeddings")]
    pub max_tokens: usize,
    #[serde(rename = "eos_token_id")]
    pub end_token: u32,
    pub hidden_size: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f32,
    model_type: String,
    rope_scaling: Option<serde_json::Value>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let read = || {
            let config: Self = serde_json::from_slice(&fs::read(&path)?)?;
            config.check()?;
            anyhow::Ok(config)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.model_type == "llama"
                && self.rope_scaling.is_none()
                && !(self.attention_bias || self.mlp_bias),
            "only Llama-style models without biases or RoPE scaling are supported"
        );
        ensure!(
            self.query_heads > 0 && self.query_heads.is_multiple_of(self.kv_heads),
            "{} query heads cannot share {} KV heads",
            self.query_heads,
            self.kv_heads
        );
        Ok(())
    }

    pub fn head_size(&self) -> usize {
        self.hidden_size / self.query_heads
    }

    /// The numbers in one token's keys, or values, of one layer.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size()
    }
}
