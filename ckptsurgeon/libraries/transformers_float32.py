"""The tensors that `from_pretrained` loads as float32 even if a narrower dtype is requested.

They are listed here because importing transformers would add seconds to every cast. A test compares the list with it.
"""

# Each row has model types, their `_keep_in_fp32_modules` (for float16), and their
# `_keep_in_fp32_modules_strict` (also for bfloat16).
_FLOAT32_PATTERNS = (
    (
        "afmoe",
        "input_layernorm k_norm norm post_attention_layernorm post_mlp_layernorm pre_mlp_layernorm q_norm",
        "expert_bias",
    ),
    ("apertus1p5", "", "audio_tokenizer vision_tokenizer"),
    (
        "axk1 deepseek_v3 dots1 dots3_note dots3_note_text dots3_note_vision_encoder ernie4_5_moe "
        "ernie4_5_vl_moe ernie4_5_vl_moe_text ernie4_5_vl_moe_vision exaone_moe glm4_moe glm4_moe_lite "
        "glm4v_moe glm4v_moe_text glm4v_moe_vision hy_v3 minicpm5_moe nemotron_h solar_open",
        "",
        "e_score_correction_bias gate.weight",
    ),
    ("axk2 deepseek_v32 glm_moe_dsa", "indexer.weights_proj", "e_score_correction_bias gate.weight"),
    ("bailing_hybrid", "", "A_log conv1d dt_bias e_score_correction_bias gate.weight"),
    ("beam mimo_v2_flash", "", "e_score_correction_bias mlp.gate.weight"),
    ("blip-2", "qformer query_tokens", ""),
    ("cohere_asr_v2", "", "alignment_head"),
    ("deepseek_ocr2_text deepseek_v2 unlimited_ocr_text", "", "gate.weight"),
    (
        "deepseek_v4",
        "self_attn.compressor.gate_proj self_attn.compressor.indexer.gate_proj "
        "self_attn.compressor.indexer.kv_proj self_attn.compressor.indexer.scorer.weights_proj "
        "self_attn.compressor.kv_proj",
        "attn_hc e_score_correction_bias ffn_hc hc_head input_layernorm kv_norm norm position_bias "
        "post_attention_layernorm q_a_norm sinks",
    ),
    (
        "ergo",
        "",
        "attention_residual_gate e_score_correction_bias embed_tokens feedforward_residual_gate "
        "input_layernorm k_norm mlp.gate.linear.weight norm post_attention_layernorm post_expert_norm "
        "post_feedforward_layernorm pre_feedforward_layernorm q_norm",
    ),
    ("esmfold2", "", "boundaries distogram_head fourier norm.bias norm.weight norm_mix norm_single norm_start"),
    ("flint", "", "gate.weight sinks"),
    (
        "glm5_next glm5_next_text glm5_next_vision",
        "",
        "A_log attn_hc.base attn_hc.scale conv1d dt_bias e_score_correction_bias ffn_hc.base ffn_hc.scale gate.weight",
    ),
    ("gpt_oss", "input_layernorm norm post_attention_layernorm", ""),
    ("gradium_phonon_tts pocket_tts", "", "freqs latent_mean latent_std"),
    ("granite_speech5_ctc granite_speech5_encoder", "", "conv.norm"),
    ("hy_v4 hy_v4_vl", "", "lm_head"),
    (
        "hy_v4 hy_v4_vl hy_v4_vl_text hy_v4_vl_vision",
        "",
        "base e_score_correction_bias fn gate.weight hc_base hc_fn hc_scale k_norm scale sinks weights_proj",
    ),
    (
        "inkling2 inkling2_text inkling2_vision",
        "",
        "attention_input e_score_correction_bias final_input mlp.gate.weight mlp_input "
        "post_attention_convolution post_mlp_convolution sconv.conv1d",
    ),
    (
        "inkling2_loop inkling2_loop_text",
        "k_message_gate.down_proj mlp_message_gate.down_proj q_message_gate.down_proj v_message_gate.down_proj",
        "attention_input e_score_correction_bias final_input forget_gate_proj message_gate_proj message_input"
        " mlp.gate.weight mlp_input post_attention_convolution post_mlp_convolution sconv.conv1d",
    ),
    (
        "inkling_audio inkling_mm_model inkling_text inkling_vision",
        "",
        "attn_sconv e_score_correction_bias gate.global_scale k_sconv mlp_sconv v_sconv",
    ),
    ("instructblip instructblipvideo", "query_tokens", ""),
    ("kimi_linear", "", "dt_bias e_score_correction_bias gate.weight"),
    ("kolibri1 kolibri1_1", "", "e_score_correction_bias"),
    ("kyutai_speech_to_text", "", "codec_model"),
    ("longcat_flash", "classifier.weight", ""),
    ("mistral_large4 mistral_large4_text", "indexer.weights_proj", "mlp.gate.weight rotary_emb"),
    ("mt5 pop2piano t5 udop umt5", "wo", ""),
    (
        "muse_spark muse_spark_audio muse_spark_text muse_spark_vision",
        "",
        "e_score_correction_bias mlp.gate.weight post_attention_residual_gate post_feedforward_residual_gate",
    ),
    ("nemo_speechlm", "", "audio_tower multi_modal_projector"),
    ("openai_privacy_filter", "", "sinks"),
    ("rwkv", "time_decay time_first", ""),
    ("slanext slanext_vision", "", "structure_attention_cell structure_generator"),
    ("voxtral", "", "embed_positions"),
)


def get_float32_patterns(model_type: object, dtype: str) -> set[str]:
    """Return the substrings that identify the tensors of `model_type` that remain float32 in a cast to `dtype`."""
    patterns: set[str] = set()
    if dtype not in ("float16", "bfloat16"):
        return patterns
    for model_types, float16_patterns, strict_patterns in _FLOAT32_PATTERNS:
        if model_type in model_types.split():
            patterns.update(strict_patterns.split())
            if dtype == "float16":
                patterns.update(float16_patterns.split())
    return patterns
