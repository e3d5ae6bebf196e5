//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, ValueEnum};
use kvferry::{Engine, EngineBuilder, LinkKind};
use serde::{Deserialize, Serialize};

/// Answers a prompt with two processes: one prefills, and kvferry moves its KV cache to the other,
/// which decodes.
#[derive(Parser)]
pub struct Options {
    /// The question to answer
    #[arg(long, value_name = "TEXT", default_value = "Why is the sky blue?")]
    pub prompt: String,

    /// A folder with config.json, tokenizer.json and model.safetensors
    /// [default: HuggingFaceTB/SmolLM2-135M-Instruct, from the hub]
    #[arg(long, value_name = "DIR")]
    pub model: Option<PathBuf>,

    /// Fail unless all tokens and logits equal, bit for bit, those of a single-process run
    #[arg(long)]
    pub verify: bool,

    #[command(flatten)]
    pub settings: Settings,

    /// Be the decode process.
    #[arg(long, hide = true, requires = "model")]
    pub decode_worker: bool,
}

// What both processes know. The prompt is no part of it.
#[derive(Args, Clone, Serialize, Deserialize)]
pub struct Settings {
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 48, value_parser = between(2, 1 << 20))]
    pub max_tokens: usize,

    /// Split prefill's KV heads over this many kvferry engines
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = between(1, 16))]
    pub prefill_shards: usize,

    /// Split decode's KV heads over this many kvferry engines
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = between(1, 16))]
    pub decode_shards: usize,

    /// Tokens in a block of prefill's cache, which is HND
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = between(1, 1024))]
    pub prefill_block_tokens: usize,

    /// Tokens in a block of decode's cache, which is NHD
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = between(1, 1024))]
    pub decode_block_tokens: usize,

    /// Tokens of the prompt that prefill computes at a time
    #[arg(long, value_name = "N", default_value = "25")]
    pub chunk_tokens: NonZeroUsize,

    /// Send each layer of each chunk as soon as it is computed
    #[arg(long)]
    pub stream: bool,

    /// How the blocks travel; rdma needs a build with `--features rdma`
    #[arg(long, value_enum, default_value_t = Link::Auto)]
    pub link: Link,

    /// Damage one received block, to show that --verify then fails
    #[arg(long)]
    pub damage_block: bool,
}

impl Settings {
    /// What the engines of both sides have in common.
    pub fn engine(&self, secret: [u8; 32]) -> EngineBuilder {
        let builder = Engine::builder().secret(secret);
        match self.link {
            Link::Auto => builder,
            Link::Tcp => builder.link(LinkKind::Tcp),
            Link::Rdma => builder.link(LinkKind::Rdma),
            Link::Local => builder.link(LinkKind::Local),
        }
    }
}

fn between(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
pub enum Link {
    Auto,
    Tcp,
    Rdma,
    Local,
}
