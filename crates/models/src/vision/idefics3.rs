//! The vision tower of SmolVLM and Idefics3. It sees a picture as square tiles, and then whole in one more.

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Builder, Tensor};
use pewter_media::picture::{self, Filter, Picture};

use super::{PatchEmbedding, PlainBlock, Vision, edge};
use crate::Result;
use crate::nn::{Linear, Norm};
use crate::tower::{Layout, Modality, Recorder, Settings, Span, Tower, TowerFiles, TowerKind, size_or};

const FENCE: &str = "<fake_token_around_image>";
/// The processor's own limit, whatever its settings.
const MAX_SIDE: usize = 4096;
/// Along a picture's side. SmolVLM has 4.
const MAX_TILES: usize = 64;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "idefics3",
    layers: "vision_model.encoder.layers.",
    in_layer: &[
        ("layer_norm1.", "ln1."),
        ("layer_norm2.", "ln2."),
        ("self_attn.q_proj.", "attn_q."),
        ("self_attn.k_proj.", "attn_k."),
        ("self_attn.v_proj.", "attn_v."),
        ("self_attn.out_proj.", "attn_out."),
        ("mlp.fc1.", "ffn_up."),
        ("mlp.fc2.", "ffn_down."),
    ],
    outside_layers: &[
        ("vision_model.embeddings.patch_embedding.", "v.patch_embd."),
        ("vision_model.embeddings.position_embedding.", "v.position_embd."),
        ("vision_model.post_layernorm.", "v.post_ln."),
        ("connector.modality_projection.proj.", "mm.model.fc."),
    ],
    ollama: None,
    open: |files| Ok(Box::new(Idefics { config: Config::read(&files)?, files })),
};

#[derive(Debug, Clone, Copy)]
struct Config {
    vision: Vision,
    /// The side of a tile, in pixels.
    tile: usize,
    /// What a picture's longer side is first resized to.
    longest_side: usize,
    splits: bool,
}

impl Config {
    fn read(files: &TowerFiles) -> Result<Self> {
        let mut config = match files.settings()? {
            Settings::Json { own, model } => Self::from_json(own, model)?,
            Settings::Mmproj(metadata) => Self::from_mmproj(files, metadata)?,
        };
        config.vision.filter = Filter::TorchvisionLanczos;
        if let Some((file, json)) = super::processor(files, &["Idefics3", "SmolVLM"])? {
            let (processor, tile) = (Fields::new(&file, &json)?, config.tile);
            config.vision.read_processor(processor, true)?;
            config.longest_side = edge(processor, "size", "longest_edge")?.unwrap_or(config.longest_side);
            config.splits = processor.get("do_image_splitting")?.unwrap_or(true);
            if edge(processor, "max_image_size", "longest_edge")?.is_some_and(|side| side != tile) {
                return Err(processor.wrong("max_image_size", format!("the tower takes tiles of {tile}")));
            }
        }
        let Self { vision: vision @ Vision { patch, merge, .. }, tile, longest_side, .. } = config;
        let is_sound = || {
            (patch..=MAX_SIDE).contains(&tile)
                && tile / patch % merge == 0
                && longest_side <= MAX_TILES * tile
        };
        vision.check(files, &config, &[longest_side], is_sound).map(|()| config)
    }

    fn from_json(json: Fields, model: Fields) -> Result<Self> {
        super::require_gelu_tanh(json, "hidden_act")?;
        let size = |key: &str, usual: usize| size_or(json, key, usual);
        let (layers, heads) = (size("num_hidden_layers", 12)?, size("num_attention_heads", 16)?);
        let sizes = [layers, size("hidden_size", 1152)?, size("intermediate_size", 3072)?, heads];
        let mut vision = Vision::new(sizes, size("patch_size", 32)?, size_or(model, "scale_factor", 2)?);
        vision.eps = json.get("layer_norm_eps")?.unwrap_or(vision.eps);
        Ok(Self { vision, tile: size("image_size", 224)?, longest_side: 4 * 364, splits: true })
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Self> {
        let tile = metadata.require("clip.vision.image_size")?;
        Ok(Self {
            vision: Vision::from_mmproj(
                files,
                metadata,
                metadata.require("clip.vision.projector.scale_factor")?,
            )?,
            tile,
            longest_side: metadata.get("clip.vision.preproc_image_size")?.unwrap_or(tile),
            splits: true,
        })
    }

    /// The patches along a tile's side.
    fn side(&self) -> usize {
        self.tile / self.vision.patch
    }

    fn tile_rows(&self) -> usize {
        self.side().pow(2) / self.vision.merged()
    }

    fn first_size(&self, size: [usize; 2]) -> [usize; 2] {
        let mut size = with_longer_side(size, self.longest_side, |short| short.next_multiple_of(2).max(1));
        if size[0].max(size[1]) > MAX_SIDE {
            size = with_longer_side(size, MAX_SIDE, |short| short.max(1));
        }
        size
    }

    /// How many tiles high and wide a picture of `size` is stretched to.
    fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        if !self.splits {
            return [1, 1];
        }
        let size = self.first_size(size);
        let longer = size[0].max(size[1]).next_multiple_of(self.tile);
        with_longer_side(size, longer, |short| short.max(1)).map(|side| side.div_ceil(self.tile))
    }
}

/// The row and column of each. A picture of one tile is seen only whole.
fn tiles([rows, columns]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    (0..rows * columns).filter(move |_| rows * columns > 1).map(move |tile| [tile / columns, tile % columns])
}

/// The shorter side keeps the proportion, rounded down in the processor's arithmetic and then adjusted.
fn with_longer_side([height, width]: [usize; 2], longer: usize, adjust: fn(usize) -> usize) -> [usize; 2] {
    let proportion = width as f64 / height as f64;
    match width >= height {
        true => [adjust((longer as f64 / proportion) as usize), longer],
        false => [longer, adjust((longer as f64 * proportion) as usize)],
    }
}

struct Idefics {
    files: TowerFiles,
    config: Config,
}

/// An attachment's size is its grid of tiles.
impl Tower for Idefics {
    fn placeholder(&self) -> &'static str {
        "<image>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.config.grid(picture::size(name, bytes)?);
        let (tile, mut spans) = (Span::Rows { count: self.config.tile_rows(), grid: None }, Vec::new());
        for [row, column] in tiles(size) {
            let line_break = if row > 0 && column == 0 { "\n" } else { "" };
            let label = format!("{line_break}{FENCE}<row_{}_col_{}>", row + 1, column + 1);
            spans.extend([Span::Text(label), tile.clone()]);
        }
        let gap = if spans.is_empty() { "" } else { "\n\n" };
        spans.extend([Span::Text(format!("{gap}{FENCE}<global-img>")), tile, Span::Text(FENCE.into())]);
        Ok(Layout { spans, size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        let [high, wide] = self.config.grid([1, 1]);
        [1, (rows / self.config.tile_rows()).clamp(1, high * wide)]
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Tensor> {
        let (vision, side, root) = (self.config.vision, self.config.side(), self.files.weights());
        let (Vision { width, eps, .. }, weights) = (vision, root.scope("vision_model"));
        let own = weights.scope("embeddings.patch_embedding");
        let convolution = PatchEmbedding::load(g, &vision, &own, "weight", 1)?.with_bias(g, &vision, &own)?;
        let table = g.weight(weights.get("embeddings.position_embedding.weight", &[side * side, width])?);
        let places = vision.places([side, side]);
        let mut patches = vision.embed(g, [tiles(grid).count() + 1, places.len()], |g, pixels, chunk| {
            let ids =
                chunk.map(|patch| places[patch % places.len()]).map(|[row, column]| row * side + column);
            let (x, positions) = (convolution.apply(g, pixels)?, g.look_up(table, ids)?);
            Ok(g.add(x, positions)?)
        })?;
        patches.transform(g, |g, index| self.block(g, &weights.scope("encoder.layers").scope(index)))?;

        let (norm, merged) =
            (Norm::layer(g, &weights.scope("post_layernorm"), width, eps)?, width * vision.merged());
        let connector = root.scope("connector.modality_projection.proj");
        let connector = Linear::load(g, &connector, [merged, self.files.text_width], false)?;
        patches.into_rows(g, |g, x| {
            let normed = norm.apply(g, x)?;
            let rows = g.reshape(normed, &[merged])?;
            connector.apply(g, rows)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let (config @ Config { vision, tile, .. }, picture) = (self.config, Picture::decode(name, bytes)?);
        let (size, grid) = (config.first_size(picture.size()), config.grid(picture.size()));
        let picture =
            picture.resized(size, vision.filter).resized(grid.map(|tiles| tiles * tile), vision.filter);
        let corners = Vec::from_iter(tiles(grid).map(|place| place.map(|at| at * tile)));
        let mut pixels = vision.patches(&picture, &corners, [config.side(); 2]);
        let whole = vision.patches(&picture.resized([tile; 2], vision.filter), &[[0, 0]], [config.side(); 2]);
        pixels.reserve_exact(whole.len());
        pixels.extend(whole);
        Ok(pixels)
    }
}

impl Idefics {
    fn block(&self, g: &mut Builder, weights: &Weights) -> Result<PlainBlock> {
        let Vision { width, ffn_width, eps, .. } = self.config.vision;
        // llama.cpp's converter once gave each of these the other's name, and SmolVLM's published files are from then.
        let is_swapped = self.files.dims("v.blk.0.ffn_down.weight").first().is_some_and(|&rows| rows > width);
        let [up, down] = if is_swapped { ["mlp.fc2", "mlp.fc1"] } else { ["mlp.fc1", "mlp.fc2"] };
        let mut square =
            |name: &str| Linear::load(g, &weights.scope("self_attn").scope(name), [width; 2], true);
        Ok(PlainBlock {
            rope: None,
            qkv: [square("q_proj")?, square("k_proj")?, square("v_proj")?],
            out: square("out_proj")?,
            attention_norm: Norm::layer(g, &weights.scope("layer_norm1"), width, eps)?,
            mlp_norm: Norm::layer(g, &weights.scope("layer_norm2"), width, eps)?,
            up: Linear::load(g, &weights.scope(up), [width, ffn_width], true)?,
            down: Linear::load(g, &weights.scope(down), [ffn_width, width], true)?,
        })
    }
}
