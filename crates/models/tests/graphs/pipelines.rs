//! The files of models that make images. The diffusers folders among the fixtures are the reference for the rest.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pewter_formats::component::read_noise;
use pewter_formats::{Result, Weights, read_json};
use pewter_graph::DType;
use pewter_models::image::flux2::Flux2;
use pewter_models::image::z_image::ZImage;
use pewter_models::image::{
    DynamicShift, Kind, LatentScaling, Parts, Pipeline, Schedule, Vae, Variant, kind_of, preflight,
};
use pewter_testing::{fixture, image_model};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assert_refused;
use crate::draft::{Stored, read_tensors, write_tensors};
use crate::writer::{Writer, array};

pub type Table = BTreeMap<String, Stored>;

const KLEIN: &str = "flux-2-klein.safetensors";
const KLEIN_GGUF: &str = "flux-2-klein-Q8_0.gguf";
const ENCODER_GGUF: &str = "Qwen3-Q8_0.gguf";
const SCHEDULER: &str = "scheduler/scheduler_config.json";

fn open(path: &Path) -> Result<Pipeline> {
    Pipeline::open(path, &Parts::default())
}

/// All that was read of the denoiser.
fn settings(pipeline: &Pipeline) -> String {
    format!("{:?}", pipeline.denoiser)
}

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(from, to).unwrap();
        return;
    }
    for entry in from.read_dir().unwrap().flatten() {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}

/// A copy of a fixture, in a folder with nothing around it.
fn copy_of(name: &str) -> (TempDir, PathBuf) {
    let home = TempDir::new().unwrap();
    let folder = home.path().join("modèle d'essai");
    copy(&image_model(name), &folder);
    (home, folder)
}

fn edit_json(file: &Path, key: &str, value: Value) {
    let mut json = read_json(file).unwrap();
    json[key] = value;
    fs::write(file, json.to_string()).unwrap();
}

fn edit_tensors(file: &Path, edit: impl FnOnce(&mut Table)) {
    let mut tensors = read_tensors(file);
    edit(&mut tensors);
    write_tensors(file, &tensors);
}

pub fn zeros(shape: &[usize]) -> Stored {
    Stored { dtype: Dtype::F32, shape: shape.into(), bytes: vec![0; 4 * shape.iter().product::<usize>()] }
}

/// What diffusers' module has, from the folder of one of a fixture's parts.
fn tensors_in(model: &str, part: &str) -> Table {
    let files = image_model(model).join(part).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().unwrap() == "safetensors");
    files.flat_map(|file| read_tensors(&file)).filter(|(name, _)| name != "bn.num_batches_tracked").collect()
}

#[track_caller]
fn assert_shaped_as(weights: Weights, reference: &Table) {
    for (name, stored) in reference {
        weights.get(name, &stored.shape).unwrap();
    }
    weights.finish().unwrap();
}

#[track_caller]
pub fn assert_holds(weights: Weights, reference: &Table) {
    for (name, stored) in reference {
        assert!(weights.get(name, &stored.shape).unwrap().bytes() == stored.bytes, "{name}");
    }
    weights.finish().unwrap();
}

#[test]
fn a_klein_folder_is_read_from_its_configs() {
    let folder = image_model("flux2-klein");
    let pipeline = open(&folder).unwrap();
    let config = Flux2 {
        channels: 128,
        heads: 2,
        head_dim: 128,
        ffn_width: 512,
        double_blocks: 1,
        single_blocks: 1,
        text_width: 192,
        time_width: 256,
        axes: vec![32; 4],
        theta: 2000.0,
        eps: 1e-6,
    };
    let vae = Vae {
        latent_channels: 32,
        widths: vec![32, 32, 64, 64],
        decoder_widths: vec![32, 32, 64, 64],
        layers_per_block: 1,
        groups: 32,
        quant_conv: true,
        post_quant_conv: true,
        has_encoder: true,
        scaling: LatentScaling::BatchNorm { eps: 1e-4 },
    };
    let dynamic =
        Some(DynamicShift { base_tokens: 256, most_tokens: 4096, base_shift: 0.5, most_shift: 1.15 });
    assert_eq!((settings(&pipeline), &pipeline.vae), (format!("{config:?}"), &vae));
    assert_eq!(pipeline.schedule, Schedule { shift: 3.0, dynamic });
    assert_eq!(pipeline.tokenizer, Some(folder.join("tokenizer")));
    assert_eq!(pipeline.summary().files.len(), 3);
    assert!(pipeline.distilled && !open(&image_model("flux2-klein-base")).unwrap().distilled);
    assert_holds(pipeline.denoiser_weights(), &tensors_in("flux2-klein", "transformer"));
    assert_holds(pipeline.vae_weights(), &tensors_in("flux2-klein", "vae"));
}

#[test]
fn a_sharded_z_image_folder_is_read_from_its_configs() {
    let pipeline = open(&image_model("z-image")).unwrap();
    let config = ZImage {
        channels: 16,
        width: 384,
        heads: 3,
        ffn_width: 1024,
        layers: 2,
        refiner_layers: 1,
        text_width: 64,
        axes: vec![32, 48, 48],
        theta: 256.0,
        eps: 1e-5,
        time_scale: 1000.0,
    };
    assert_eq!(settings(&pipeline), format!("{config:?}"));
    assert_eq!(pipeline.vae.scaling, LatentScaling::Affine { factor: 0.3611, shift: 0.1159 });
    assert_eq!((pipeline.schedule, pipeline.distilled), (Schedule { shift: 3.0, dynamic: None }, true));
    assert_holds(pipeline.denoiser_weights(), &tensors_in("z-image", "transformer"));
}

#[test]
fn single_files_imply_what_the_folder_states() {
    for (files, folder) in [
        ("flux2-klein-files", "flux2-klein"),
        ("flux2-klein-k-quants", "flux2-klein"),
        ("z-image-files", "z-image"),
    ] {
        let [inferred, stated] = [files, folder].map(|name| open(&image_model(name)).unwrap());
        assert_eq!((settings(&inferred), &inferred.vae), (settings(&stated), &stated.vae));
        assert_eq!((inferred.schedule, inferred.distilled), (stated.schedule, true));
        assert_eq!(inferred.tokenizer, None);
        assert_shaped_as(inferred.denoiser_weights(), &tensors_in(folder, "transformer"));
        assert_shaped_as(inferred.vae_weights(), &tensors_in(folder, "vae"));
    }
}

#[test]
fn a_lone_encoder_and_an_ldm_vae_imply_their_configs() {
    let [inferred, stated] =
        ["flux2-klein-single", "flux2-klein"].map(|name| open(&image_model(name)).unwrap());
    let read = |files: &Pipeline| pewter_models::LanguageModel::read(&files.text_encoder).unwrap();
    let [mut encoder, published]: [pewter_models::nn::Decoder; 2] =
        [&inferred, &stated].map(read).map(crate::settings);
    encoder.config.context = published.config.context;
    encoder.config.tied_embeddings = published.config.tied_embeddings;
    assert_eq!((encoder, &inferred.vae), (published, &stated.vae));
    assert_eq!(inferred.tokenizer, Some(image_model("flux2-klein-single")));
    assert_shaped_as(inferred.vae_weights(), &tensors_in("flux2-klein", "vae"));
}

#[test]
fn fused_projections_are_cut_in_place_and_the_last_modulation_is_swapped() {
    let file = image_model("flux2-klein-single").join(KLEIN);
    let (stored, mut pipeline) = (read_tensors(&file), open(&file).unwrap());
    let weights = pipeline.denoiser_weights();
    for (fused, modules) in
        [("img_attn", ["to_q", "to_k", "to_v"]), ("txt_attn", ["add_q_proj", "add_k_proj", "add_v_proj"])]
    {
        let thirds = modules.map(|module| {
            weights.get(&format!("transformer_blocks.1.attn.{module}.weight"), &[256, 256]).unwrap()
        });
        assert!(thirds.iter().all(|third| third.location().0.is_mapped()));
        let whole = thirds.each_ref().map(|third| third.bytes()).concat();
        assert!(whole == stored[&format!("double_blocks.1.{fused}.qkv.weight")].bytes);
    }
    let (shift, scale) = stored["final_layer.adaLN_modulation.1.weight"].bytes.split_at(256 * 256 * 2);
    assert!(weights.get("norm_out.linear.weight", &[512, 256]).unwrap().bytes() == [scale, shift].concat());
    drop(weights);

    pipeline.quantize_at_load(DType::Q8_0).unwrap();
    let key = pipeline.denoiser_weights().get("transformer_blocks.0.attn.to_k.weight", &[256, 256]);
    let in_vae = pipeline.vae_weights().get("decoder.mid_block.attentions.0.to_k.weight", &[64, 64]);
    assert_eq!([key.unwrap().dtype(), in_vae.unwrap().dtype()], [DType::Q8_0, DType::F32]);
}

#[test]
fn a_transformer_may_have_a_prefix_or_the_names_of_diffusers() {
    let (_home, folder) = copy_of("flux2-klein-single");
    let expected = settings(&open(&folder).unwrap());
    edit_tensors(&folder.join(KLEIN), |tensors| {
        let rename = |name: String| format!("model.diffusion_model.{}", name.replace(".scale", ".weight"));
        *tensors = std::mem::take(tensors).into_iter().map(|(name, stored)| (rename(name), stored)).collect();
    });
    assert_eq!(settings(&open(&folder).unwrap()), expected);

    let tensors = tensors_in("flux2-klein", "transformer");
    write_tensors(&folder.join(KLEIN), &tensors);
    assert_holds(open(&folder).unwrap().denoiser_weights(), &tensors);
}

#[test]
fn a_gguf_needs_no_metadata_and_its_original_shapes_are_restored() {
    const EMBEDDER: &str = "context_embedder.weight";
    const BF16: u32 = 30;
    let (_home, folder) = copy_of("flux2-klein-files");
    let tensors = tensors_in("flux2-klein", "transformer");
    let mut file = Writer::new();
    for (name, stored) in &tensors {
        let dims = Vec::from_iter(stored.shape.iter().rev().map(|&dim| dim as u64));
        file = file.tensor(name, if name == EMBEDDER { &[256, 192] } else { &dims }, BF16, &stored.bytes);
    }
    let with_shape = |dims: [i32; 2]| {
        let dims = array(5, 2, &dims.map(i32::to_le_bytes).concat());
        let file = file.clone().value(&format!("comfy.gguf.orig_shape.{EMBEDDER}"), 9, &dims);
        fs::write(folder.join(KLEIN_GGUF), file.bytes()).unwrap();
        open(&folder)
    };
    assert_holds(with_shape([256, 192]).unwrap().denoiser_weights(), &tensors);
    assert_refused(with_shape([-256, -192]), &["damaged", "orig_shape"]);
}

/// Whether it is distilled, or `None` if that has to be stated.
fn is_distilled(path: &Path) -> Option<bool> {
    let stated =
        |variant| Pipeline::open(path, &Parts { variant: Some(variant), ..Parts::default() }).unwrap();
    assert!(stated(Variant::Distilled).distilled && !stated(Variant::Base).distilled);
    let opened =
        open(path).inspect_err(|error| assert!(error.to_string().contains("--variant base"), "{error}"));
    opened.ok().map(|pipeline| pipeline.distilled)
}

#[test]
fn only_a_published_name_tells_whether_a_file_is_distilled() {
    let z_image = [
        ("z_image_bf16.safetensors", Some(false)),
        ("z-image-Q8_0.gguf", Some(false)),
        ("z_image_base_BF16 (1).gguf", Some(false)),
        ("z_image_turbo_bf16.safetensors", Some(true)),
        ("z_image_turbo-Q4_K.gguf", Some(true)),
        ("ZImageTurbo.UD-IQ4_XS.gguf", Some(true)),
        ("z_image.safetensors", None),
        ("z_image_de_turbo_v1_bf16.safetensors", None),
        ("z_image_bf16_lightning.safetensors", None),
        ("myTurboMix_v2.safetensors", None),
        ("flux-2-klein-4b.safetensors", None),
    ];
    let klein = [
        ("flux-2-klein-4b.safetensors", Some(true)),
        ("flux-2-klein-9b-kv-Q4_K_M.gguf", Some(true)),
        ("flux-2-klein-base-9b.safetensors", Some(false)),
        ("FLUX.2-klein-base-4B-Q4_0.gguf", Some(false)),
        ("klein-portraits.gguf", None),
    ];
    for (model, file, names) in [
        ("z-image-files", "z-image-turbo-Q8_0.gguf", &z_image[..]),
        ("flux2-klein-files", KLEIN_GGUF, &klein),
    ] {
        let (_home, folder) = copy_of(model);
        let mut file = folder.join(file);
        for &(name, expected) in names {
            fs::rename(&file, folder.join(name)).unwrap();
            file = folder.join(name);
            assert_eq!(is_distilled(&file), expected, "{name}");
            if let Ok(pipeline) = open(&file) {
                let is_z_base = model == "z-image-files" && !pipeline.distilled;
                assert_eq!(pipeline.schedule.shift, if is_z_base { 6.0 } else { 3.0 }, "{name}");
                assert_eq!(
                    pipeline.refuses_references.is_some_and(|why| why.contains("KV")),
                    name.contains("kv"),
                    "{name}"
                );
            }
        }
    }
}

#[test]
fn a_repository_that_contradicts_a_files_name_leaves_it_open() {
    let (home, folder) = copy_of("z-image-files");
    let snapshot = home.path().join("models--acme--Z-Image-Turbo-GGUF/snapshots").join("a".repeat(40));
    fs::rename(folder.join("z-image-turbo-Q8_0.gguf"), folder.join("z-image-Q8_0.gguf")).unwrap();
    copy(&folder, &snapshot);
    assert_eq!([is_distilled(&folder), is_distilled(&snapshot)], [Some(false), None]);
}

#[test]
fn a_klein_folder_that_does_not_say_is_a_base_model_unless_it_has_the_others_name() {
    let (home, folder) = copy_of("flux2-klein");
    edit_json(&folder.join("model_index.json"), "is_distilled", Value::Null);
    assert_eq!(is_distilled(&folder), Some(false));
    fs::rename(folder, home.path().join("FLUX.2-klein-4B")).unwrap();
    assert_eq!(is_distilled(&home.path().join("FLUX.2-klein-4B")), Some(true));
}

#[test]
fn a_z_image_folder_is_told_by_its_shift_or_its_published_name() {
    let (home, mut folder) = copy_of("z-image");
    for (name, shift, expected) in [
        ("mine", 3, Some(true)),
        ("mine", 6, Some(false)),
        ("mine", 5, None),
        ("Z-Image-Turbo", 6, Some(true)),
        ("Z-Image-Base", 3, Some(false)),
        ("Z-Image-De-Turbo", 3, None),
    ] {
        fs::rename(&folder, home.path().join(name)).unwrap();
        folder = home.path().join(name);
        edit_json(&folder.join(SCHEDULER), "shift", json!(shift));
        assert_eq!(is_distilled(&folder), expected, "{name}, {shift}");
    }
}

#[test]
fn parts_are_found_by_their_tensors_or_the_flag_is_named() {
    let (home, single, z_image) =
        (TempDir::new().unwrap(), image_model("flux2-klein-single"), image_model("z-image-files"));
    let path = |name: &str| home.path().join(name);
    let model = path("diffusion_models/a.safetensors");
    copy(&single.join(KLEIN), &model);
    assert_refused(open(&model), &["no text encoder", "--text-encoder"]);

    copy(&single.join("qwen3.safetensors"), &path("text_encoders/b.safetensors"));
    copy(&z_image.join("ae.safetensors"), &path("vae/c.safetensors"));
    fs::write(path("vae/cut.safetensors"), "cut").unwrap();
    assert_refused(open(&model), &["--vae", "16 latent channels", "cut.safetensors is truncated"]);

    copy(&single.join("ae.safetensors"), &path("vae/d.safetensors"));
    assert_refused(open(&model), &["--tokenizer"]);
    let tokenizer = Some(single.join("tokenizer.json"));
    let variant = Some(Variant::Distilled);
    let pipeline =
        Pipeline::open(&model, &Parts { tokenizer: tokenizer.clone(), variant, ..Parts::default() }).unwrap();
    assert_eq!(
        (pipeline.text_encoder.path(), &pipeline.tokenizer),
        (&*path("text_encoders/b.safetensors"), &tokenizer)
    );

    copy(&z_image.join(ENCODER_GGUF), &path("text_encoders/e.gguf"));
    assert_refused(open(&model), &["several text encoders", "b.safetensors", "e.gguf", "--text-encoder"]);
    copy(&model, &path("diffusion_models/f.safetensors"));
    assert_refused(open(&path("diffusion_models")), &["several models", "a.safetensors", "f.safetensors"]);
}

#[test]
fn named_parts_replace_a_folders_own_and_must_fit() {
    let [klein, files, z_image] = ["flux2-klein", "flux2-klein-files", "z-image"].map(image_model);
    let with_encoder =
        |path: &Path| Pipeline::open(&klein, &Parts { text_encoder: Some(path.into()), ..Parts::default() });
    let with_vae =
        |path: &Path| Pipeline::open(&klein, &Parts { vae: Some(path.into()), ..Parts::default() });
    assert!(with_encoder(&files.join(ENCODER_GGUF)).unwrap().text_encoder.gguf().is_some());
    assert!(
        with_vae(&files)
            .unwrap()
            .summary()
            .files
            .iter()
            .any(|(file, _)| *file == files.join("vae.safetensors"))
    );
    assert_refused(with_encoder(&z_image), &["4 layers", "at least 28", "--text-encoder"]);
    assert_refused(with_encoder(&fixture("llama")), &["is no Qwen3"]);
    assert_refused(
        with_encoder(&fixture("ollama/manifests/registry.ollama.ai/library/gemma4/latest")),
        &["is no Qwen3"],
    );
    assert_refused(with_vae(&z_image), &["16 latent channels", "needs 32", "--vae"]);
    assert_refused(with_vae(&files.join(ENCODER_GGUF)), &["holds no VAE"]);
    assert_refused(with_vae(&files.join("absent")), &["cannot read", "absent"]);
}

#[test]
fn a_vae_may_lack_its_encoder() {
    let (_home, folder) = copy_of("flux2-klein-single");
    edit_tensors(&folder.join("ae.safetensors"), |tensors| {
        tensors.retain(|name, _| !name.starts_with("encoder."))
    });
    let vae = open(&folder).unwrap().vae;
    assert_eq!((vae.has_encoder, vae.quant_conv, vae.post_quant_conv), (false, false, true));
}

#[test]
fn other_and_absurd_settings_are_refused_by_name() {
    let (_home, folder) = copy_of("flux2-klein");
    let (index, transformer, vae) = ("model_index.json", "transformer/config.json", "vae/config.json");
    for (file, key, value, message) in [
        (index, "_class_name", json!("Flux2Pipeline"), "Flux.2 dev"),
        (index, "_class_name", json!("StableDiffusionXLPipeline"), "StableDiffusionXLPipeline"),
        (index, "_class_name", json!("ZImagePipeline"), "ZImageTransformer2DModel"),
        (index, "scheduler", json!(["diffusers", "FlowMatchHeunDiscreteScheduler"]), "FlowMatchHeun"),
        (index, "transformer", json!(["own", "Transformer"]), "\"own\""),
        (transformer, "_class_name", json!("DiffusionTransformer"), "DiffusionTransformer"),
        (SCHEDULER, "_class_name", json!("DDIMScheduler"), "DDIMScheduler"),
        (SCHEDULER, "use_karras_sigmas", json!(true), "use_karras_sigmas"),
        (SCHEDULER, "shift", json!(0), "shift is 0"),
        (SCHEDULER, "max_image_seq_len", json!(256), "max_image_seq_len"),
        (transformer, "guidance_embeds", json!(true), "Flux.2 dev"),
        (transformer, "axes_dims_rope", json!([32, 32, 32, 30]), "RoPE axes"),
        (transformer, "axes_dims_rope", json!([u64::MAX, 65, 32, 32]), "RoPE axes"),
        (transformer, "num_layers", json!(1u64 << 40), "double blocks"),
        (transformer, "num_attention_heads", json!(u64::MAX), "damaged"),
        (transformer, "joint_attention_dim", json!(7680), "Qwen3-4B"),
        (vae, "block_out_channels", json!([32, 32, 64]), "3 levels"),
        (vae, "norm_num_groups", json!(0), "groups"),
        (vae, "act_fn", json!("mish"), "act_fn"),
    ] {
        let (file, original) = (folder.join(file), image_model("flux2-klein").join(file));
        edit_json(&file, key, value);
        assert_refused(open(&folder), &[message]);
        copy(&original, &file);
    }
}

#[test]
fn other_and_absurd_tensors_are_refused_by_name() {
    let (_home, folder) = copy_of("flux2-klein-single");
    let (file, original) = (folder.join(KLEIN), read_tensors(&folder.join(KLEIN)));
    let fp8 = Stored { dtype: Dtype::F8_E4M3, shape: vec![2, 2], bytes: vec![0; 4] };
    for (name, stored, message) in [
        ("single_blocks.0.linear1.weight", fp8, "fp8"),
        ("guidance_in.in_layer.weight", zeros(&[1]), "Flux.2 dev"),
        ("double_blocks.99999999.img_mlp.0.weight", zeros(&[1]), "number of transformer_blocks"),
        ("double_blocks.0.img_attn.qkv.weight", zeros(&[4, 2]), "shape [4, 2]"),
        ("double_blocks.0.img_attn.norm.query_norm.scale", zeros(&[0]), "shape [0]"),
        ("img_in.weight", zeros(&[256]), "shape [256]"),
    ] {
        let mut tensors = original.clone();
        tensors.insert(name.into(), stored);
        write_tensors(&file, &tensors);
        assert_refused(open(&file), &[message]);
    }
    write_tensors(&file, &Table::from([("double_blocks.0.img_mod.lin.weight".into(), zeros(&[1]))]));
    assert_refused(open(&file), &["Flux.1"]);
}

#[test]
fn each_kind_of_model_names_its_command() {
    let files = image_model("flux2-klein-files");
    for path in [
        image_model("z-image"),
        image_model("flux2-klein-single").join(KLEIN),
        files.join(KLEIN_GGUF),
        files.clone(),
    ] {
        assert_eq!(kind_of(&path).unwrap(), Some(Kind::Generator));
        assert_refused(pewter_models::open(&path), &["`pewter image`"]);
    }
    for path in [fixture("llama"), files.join(ENCODER_GGUF)] {
        assert_eq!(kind_of(&path).unwrap(), None);
        assert_refused(open(&path), &["language model", "`pewter generate`"]);
    }
    let upscaler = image_model("esrgan-x4");
    assert_eq!(kind_of(&upscaler).unwrap(), Some(Kind::Upscaler));
    assert_refused(pewter_models::open(&upscaler), &["`pewter upscale`"]);
    assert_refused(open(&upscaler), &["`pewter upscale`"]);
}

#[test]
fn noise_is_one_finite_tensor() {
    let home = TempDir::new().unwrap();
    let noise = |name: &str, values: [f32; 2]| {
        let stored = Stored { bytes: values.map(f32::to_le_bytes).concat(), ..zeros(&[1, 2]) };
        write_tensors(&home.path().join("noise"), &Table::from([(name.into(), stored)]));
        read_noise(&home.path().join("noise"))
    };
    assert_eq!(noise("latents", [0.5, -2.0]).unwrap(), (vec![1, 2], vec![0.5, -2.0]));
    assert_refused(noise("noise", [0.5, -2.0]), &["named latents"]);
    assert_refused(noise("latents", [0.5, f32::NAN]), &["not finite"]);
}

#[test]
fn no_value_in_a_config_causes_a_panic() {
    let values = json!([null, 0, -1, 1e300, 16_777_216, u64::MAX, "", [], [0, u64::MAX, 1, 1], {}]);
    for model in ["flux2-klein", "z-image"] {
        let mut outcomes = [0, 0];
        let files = ["model_index.json", SCHEDULER, "transformer/config.json", "vae/config.json"];
        let configs = files.map(|file| (file, fs::read_to_string(image_model(model).join(file)).unwrap()));
        for (index, (_, text)) in configs.iter().enumerate() {
            let config: Value = serde_json::from_str(text).unwrap();
            for key in config.as_object().unwrap().keys() {
                for value in values.as_array().unwrap() {
                    let (mut configs, mut config) = (configs.clone(), config.clone());
                    config[key] = value.clone();
                    configs[index].1 = config.to_string();
                    outcomes[usize::from(preflight::folder(&configs, true).is_ok())] += 1;
                }
            }
        }
        assert!(!outcomes.contains(&0), "{model}: {outcomes:?}");
    }
}
