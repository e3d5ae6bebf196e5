//! A Llama-style transformer in `f32` on the CPU. It keeps no state: all of that is in a [`KvStore`].

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};

use crate::files::{Config, WEIGHTS};

/// The two things that attention remembers of a token.
#[derive(Clone, Copy)]
pub enum Part {
    Keys = 0,
    Values = 1,
}

/// Where keys and values live. Data is in `[token][head][dim]` order.
pub trait KvStore {
    /// Stores `tokens`, which follow those already stored.
    fn write(&self, layer: usize, part: Part, tokens: Range<usize>, data: &[f32]) -> Result<()>;

    /// Returns the first `tokens` tokens.
    fn read(&self, layer: usize, part: Part, tokens: usize) -> Result<Vec<f32>>;
}

pub struct Model {
    pub config: Config,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    output: Tensor,
}

struct Layer {
    attention_norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    mlp_norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Model {
    pub fn load(folder: &Path, config: Config) -> Result<Self> {
        let path = folder.join(WEIGHTS);
        let weights = candle_core::safetensors::load(&path, &Device::Cpu)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let weight = |name: &str| {
            let tensor = weights.get(&format!("{name}.weight"));
            let tensor = tensor.with_context(|| format!("{} lacks {name}", path.display()))?;
            anyhow::Ok(tensor.to_dtype(DType::F32)?)
        };
        let layer = |index: usize| {
            let weight = |name: &str| weight(&format!("model.layers.{index}.{name}"));
            Ok(Layer {
                attention_norm: weight("input_layernorm")?,
                query: weight("self_attn.q_proj")?,
                key: weight("self_attn.k_proj")?,
                value: weight("self_attn.v_proj")?,
                output: weight("self_attn.o_proj")?,
                mlp_norm: weight("post_attention_layernorm")?,
                gate: weight("mlp.gate_proj")?,
                up: weight("mlp.up_proj")?,
                down: weight("mlp.down_proj")?,
            })
        };
        let embedding = weight("model.embed_tokens")?;
        let tied = !weights.contains_key("lm_head.weight");
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: weight("model.norm")?,
            output: if tied { embedding.clone() } else { weight("lm_head")? },
            embedding,
            config,
        })
    }

    /// Computes `prompt` in chunks and returns the logits of the token after it.
    ///
    /// `computed(layer, tokens)` is called as soon as `store` holds that layer of those tokens.
    pub fn prefill(
        &self,
        prompt: &[u32],
        chunk_tokens: usize,
        store: &dyn KvStore,
        mut computed: impl FnMut(usize, Range<usize>) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for (index, chunk) in prompt.chunks(chunk_tokens).enumerate() {
            logits = self.forward(chunk, index * chunk_tokens, store, &mut computed)?;
        }
        Ok(logits)
    }

    /// Computes one token and returns the logits of the next.
    pub fn step(&self, token: u32, position: usize, store: &dyn KvStore) -> Result<Vec<f32>> {
        self.forward(&[token], position, store, &mut |_, _| Ok(()))
    }

    fn forward(
        &self,
        tokens: &[u32],
        first: usize,
        store: &dyn KvStore,
        computed: &mut dyn FnMut(usize, Range<usize>) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let config = &self.config;
        let positions = first..first + tokens.len();
        let rotation = Rotation::new(config, positions.clone())?;
        let mask = causal_mask(positions.clone())?;
        let by_head = |x: Tensor| x.reshape((tokens.len(), (), config.head_size()));

        let mut hidden = self.embedding.embedding(&Tensor::new(tokens, &Device::Cpu)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let x = self.rms_norm(&hidden, &layer.attention_norm)?;
            let queries = rotation.apply(&by_head(linear(&x, &layer.query)?)?)?;
            let keys = rotation.apply(&by_head(linear(&x, &layer.key)?)?)?;
            let values = linear(&x, &layer.value)?;

            let extend = |part, new: Tensor| {
                store.write(index, part, positions.clone(), &new.flatten_all()?.to_vec1()?)?;
                let all = store.read(index, part, positions.end)?;
                let shape = (positions.end, config.kv_heads, config.head_size());
                anyhow::Ok(Tensor::from_vec(all, shape, &Device::Cpu)?)
            };
            let (keys, values) = (extend(Part::Keys, keys)?, extend(Part::Values, values)?);
            computed(index, positions.clone())?;

            hidden = (hidden + linear(&attend(&queries, &keys, &values, &mask)?, &layer.output)?)?;
            let x = self.rms_norm(&hidden, &layer.mlp_norm)?;
            let x = (linear(&x, &layer.gate)?.silu()? * linear(&x, &layer.up)?)?;
            hidden = (hidden + linear(&x, &layer.down)?)?;
        }
        let last = self.rms_norm(&hidden.narrow(0, tokens.len() - 1, 1)?, &self.norm)?;
        Ok(linear(&last, &self.output)?.flatten_all()?.to_vec1()?)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let root = (x.sqr()?.mean_keepdim(D::Minus1)? + self.config.rms_norm_eps)?.sqrt()?;
        Ok(x.broadcast_div(&root)?.broadcast_mul(weight)?)
    }
}

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(x.matmul(&weight.t()?)?)
}

/// Grouped-query attention. Takes `[token][head][dim]` tensors and returns `[token][hidden]`.
fn attend(queries: &Tensor, keys: &Tensor, values: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let (tokens, query_heads, head_size) = queries.dims3()?;
    let (context, kv_heads, _) = keys.dims3()?;
    // Query heads that share a KV head become rows of one matrix, so no key is copied.
    let queries = queries.transpose(0, 1)?.reshape((kv_heads, (), head_size))?;
    let scores = (queries.matmul(&keys.permute((1, 2, 0))?)? / (head_size as f64).sqrt())?;
    let scores = scores.reshape((query_heads, tokens, context))?.broadcast_add(mask)?;
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    let weights = weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
    let mixed = weights.reshape((kv_heads, (), context))?.matmul(&values.transpose(0, 1)?)?;
    Ok(mixed.reshape((query_heads, tokens, head_size))?.transpose(0, 1)?.reshape((tokens, ()))?)
}

/// What to add to the scores so that no token sees a later one.
fn causal_mask(positions: Range<usize>) -> Result<Tensor> {
    let shape = (positions.len(), positions.end);
    let row = |own| (0..shape.1).map(move |seen| if seen > own { f32::NEG_INFINITY } else { 0.0 });
    Ok(Tensor::from_vec(positions.flat_map(row).collect(), shape, &Device::Cpu)?)
}

/// The rotary position embedding of a run of tokens.
struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    fn new(config: &Config, positions: Range<usize>) -> Result<Self> {
        let pairs = config.head_size() / 2;
        let shape = (positions.len(), 1, pairs);
        let frequency = |pair| config.rope_theta.powf(-(pair as f32) / pairs as f32);
        let row = |position| (0..pairs).map(move |pair| position as f32 * frequency(pair));
        let angles = Tensor::from_vec(positions.flat_map(row).collect(), shape, &Device::Cpu)?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()? })
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let pairs = self.cos.dim(2)?;
        let (a, b) = (x.narrow(2, 0, pairs)?, x.narrow(2, pairs, pairs)?);
        let first = (a.broadcast_mul(&self.cos)? - b.broadcast_mul(&self.sin)?)?;
        let second = (a.broadcast_mul(&self.sin)? + b.broadcast_mul(&self.cos)?)?;
        Ok(Tensor::cat(&[first, second], 2)?)
    }
}
