"""Pairs of small models that compute the same function in different code, for matching by activations."""

from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")
vision = torchvision.models

WIDTH = 48
HEAD_COUNT = 4
CLASS_COUNT = 10
VOCABULARY_SIZE = 101
MAX_LENGTH = 20
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEAD_COUNT}
DECODER = {
    **ENCODER,
    "vocab_size": VOCABULARY_SIZE,
    "intermediate_size": 80,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
LLAMA = {**DECODER, "num_key_value_heads": 2, "head_dim": 12, "rms_norm_eps": 1e-5}
GPT = {"n_embd": WIDTH, "n_layer": 2, "n_head": HEAD_COUNT, "vocab_size": VOCABULARY_SIZE, "n_positions": MAX_LENGTH}


class ImplementationPair(NamedTuple):
    build_source: Any
    build_target: Any
    sample_inputs: Any


def sample_images(size=32):
    return (torch.randn(2, 3, size, size),)


def sample_tokens():
    return (torch.randint(3, VOCABULARY_SIZE, (2, 7)),)


def sample_features(*shape):
    return (torch.randn(2, *shape),)


def build_transformers_model(class_name, **settings):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**settings))


def use_transformers(class_name, **settings):
    return partial(build_transformers_model, class_name, **settings)


def use_classifier(architecture, **settings):
    return use_transformers(f"{architecture}ForImageClassification", num_labels=CLASS_COUNT, **settings)


def use_decoder(architecture, rotary_factor=1.0, **settings):
    rope = {**ROPE, "partial_rotary_factor": rotary_factor}
    return use_transformers(f"{architecture}ForCausalLM", rope_parameters=rope, **settings)


def use_timm(name, **settings):
    return partial(timm.create_model, name, num_classes=CLASS_COUNT, **settings)


def use_torchvision(build, *args, **settings):
    return partial(build, *args, num_classes=CLASS_COUNT, **settings)


def get_main_output(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def randomize_weights(model):
    """Give each tensor distinct values of a size at which it matters, as training does, so that mistakes show."""
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif isinstance(tensor, nn.Parameter) and tensor.squeeze().ndim > 1:
                tensor.normal_(0, tensor.squeeze()[0].numel() ** -0.5)
            elif isinstance(tensor, nn.Parameter) or name.endswith("running_mean"):
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


def build_torch_encoder(hidden_size=80, *, is_pre_norm=False, activation="gelu", final_norm=None):
    layer = nn.TransformerEncoderLayer(
        WIDTH, HEAD_COUNT, hidden_size, activation=activation, batch_first=True, norm_first=is_pre_norm
    )
    return nn.TransformerEncoder(layer, 2, final_norm, enable_nested_tensor=False)


class TorchLanguageModel(nn.Module):
    """GPT-2 from torch.nn's layers."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.positions = nn.Parameter(torch.zeros(1, MAX_LENGTH, WIDTH))
        activation = nn.GELU(approximate="tanh")
        self.body = build_torch_encoder(
            4 * WIDTH, is_pre_norm=True, activation=activation.forward, final_norm=nn.LayerNorm(WIDTH)
        )

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        hidden = self.body(self.tokens(ids) + self.positions[:, : ids.shape[1]], mask)
        return hidden @ self.tokens.weight.T


class TorchSpeechEncoder(nn.Module):
    """Whisper's encoder from torch.nn's layers."""

    def __init__(self):
        super().__init__()
        convolutions = [nn.Conv1d(8, WIDTH, 3, padding=1), nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1)]
        self.stem = nn.Sequential(convolutions[0], nn.GELU(), convolutions[1], nn.GELU())
        self.positions = nn.Parameter(torch.zeros(WIDTH, 10))
        self.blocks = nn.ModuleList(TorchSpeechBlock() for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, spectrogram):
        hidden = (self.stem(spectrogram) + self.positions).mT
        for block in self.blocks:
            hidden = block(hidden)
        return self.norm(hidden)


class TorchSpeechBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 80), nn.GELU(), nn.Linear(80, WIDTH))

    def forward(self, hidden):
        normalized = self.norm(hidden)
        layers = (self.value, self.key, self.query)
        value, key, query = (layer(normalized).unflatten(-1, (HEAD_COUNT, -1)) for layer in layers)
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        hidden = hidden + self.out(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value).flatten(2))
        return hidden + self.mlp(hidden)


class BartDecoderLayers(nn.Module):
    """The layers of BART's decoder, with the signature of `nn.TransformerDecoder`."""

    def __init__(self):
        super().__init__()
        sizes = {"decoder_layers": 2, "decoder_attention_heads": HEAD_COUNT, "decoder_ffn_dim": 80}
        model = build_transformers_model(
            "BartForCausalLM", d_model=WIDTH, vocab_size=VOCABULARY_SIZE, attn_implementation="eager", **sizes
        )
        self.layers = model.model.decoder.layers

    def forward(self, hidden, memory):
        for layer in self.layers:
            hidden = get_main_output(layer(hidden, encoder_hidden_states=memory))
        return hidden


class UnrolledLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 8)

    def forward(self, frames):
        state = None
        outputs = []
        for frame in frames.unbind(1):
            state = self.cell(frame, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)


def build_torch_decoder():
    return nn.TransformerDecoder(
        nn.TransformerDecoderLayer(WIDTH, HEAD_COUNT, 80, activation="gelu", batch_first=True), 2
    )


def build_bert_encoder():
    return build_transformers_model("BertModel", **DECODER, layer_norm_eps=1e-5).encoder


def build_whisper_encoder():
    sizes = {"encoder_layers": 2, "encoder_attention_heads": HEAD_COUNT, "encoder_ffn_dim": 80, "d_model": WIDTH}
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=10, **sizes)
    return transformers.models.whisper.modeling_whisper.WhisperEncoder(config)


def build_spectrogram_vit():
    """timm's distilled ViT, with the input and the output of an audio spectrogram transformer."""
    model = timm.models.VisionTransformerDistilled(
        img_size=(16, 24), patch_size=8, in_chans=1, embed_dim=WIDTH, depth=2, num_heads=HEAD_COUNT, num_classes=0
    )
    model.forward = lambda spectrogram: model.forward_features(spectrogram.mT.unsqueeze(1))
    return model


VIT = {**ENCODER, "image_size": 32, "patch_size": 8, "intermediate_size": 4 * WIDTH, "layer_norm_eps": 1e-6}
TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": HEAD_COUNT}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4]}
HF_SWIN = {**SWIN, "image_size": 32, "patch_size": 2, "window_size": 4}
TIMM_SWIN = {**SWIN, "img_size": 32, "patch_size": 2, "window_size": 4}
TORCHVISION_SWIN = {**SWIN, "patch_size": [2, 2], "window_size": [4, 4]}
STAGE_WIDTHS = [8, 16, 24, 32]
STAGE_DEPTHS = [1, 2, 2, 1]
CONVNEXT = {"hidden_sizes": STAGE_WIDTHS, "depths": STAGE_DEPTHS, "layer_norm_eps": 1e-6}
SPEECH = {**ENCODER, "intermediate_size": 80, "conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
BIDIRECTIONAL = {**DECODER, "max_position_embeddings": MAX_LENGTH, "tie_word_embeddings": True}
T5 = {"vocab_size": VOCABULARY_SIZE, "d_model": WIDTH, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": HEAD_COUNT}
GPTJ = {**GPT, "n_head": 8, "n_embd": 64, "rotary_dim": 4, "bos_token_id": 1, "eos_token_id": 2}


def build_torchvision_convnext():
    widths = zip(STAGE_WIDTHS, [*STAGE_WIDTHS[1:], None], STAGE_DEPTHS, strict=True)
    return vision.ConvNeXt([vision.convnext.CNBlockConfig(*stage) for stage in widths], num_classes=CLASS_COUNT)


def build_timm_clip():
    model = timm.create_model("vit_base_patch16_clip_quickgelu_224", **TIMM_VIT)
    model.head = nn.Linear(WIDTH, CLASS_COUNT, bias=False)
    return model


def build_torchvision_swin_v2():
    blocks = vision.swin_transformer
    parts = {"block": blocks.SwinTransformerBlockV2, "downsample_layer": blocks.PatchMergingV2}
    return vision.SwinTransformer(**TORCHVISION_SWIN, **parts, num_classes=CLASS_COUNT)


# Each item is a list of implementations of one network, and its inputs.
FAMILIES = {
    "resnet18": (
        {
            "timm": use_timm("resnet18"),
            "torchvision": use_torchvision(vision.resnet18),
            "transformers": use_classifier(
                "ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
            ),
        },
        sample_images,
    ),
    "resnet50": (
        {
            "timm": use_timm("resnet50", layers=STAGE_DEPTHS),
            "torchvision": use_torchvision(vision.ResNet, vision.resnet.Bottleneck, STAGE_DEPTHS),
            "transformers": use_classifier("ResNet", depths=STAGE_DEPTHS),
        },
        sample_images,
    ),
    "resnext": (
        {
            "timm": use_timm("resnext50_32x4d", layers=STAGE_DEPTHS),
            "torchvision": use_torchvision(
                vision.ResNet, vision.resnet.Bottleneck, STAGE_DEPTHS, groups=32, width_per_group=4
            ),
        },
        sample_images,
    ),
    "densenet121": (
        {"timm": use_timm("densenet121"), "torchvision": use_torchvision(vision.densenet121)},
        sample_images,
    ),
    "inception_v3": (
        {
            "timm": use_timm("inception_v3"),
            "torchvision": use_torchvision(vision.inception_v3, aux_logits=False, init_weights=False),
        },
        partial(sample_images, 80),
    ),
    "vgg11": (
        {"timm": use_timm("vgg11_bn"), "torchvision": use_torchvision(vision.vgg11_bn, init_weights=False)},
        lambda: (torch.randn(1, 3, 224, 224),),
    ),
    "mobilenet_v2": (
        {
            "timm": use_timm("mobilenetv2_100"),
            "torchvision": use_torchvision(vision.mobilenet_v2),
            "transformers": use_classifier("MobileNetV2", tf_padding=False, layer_norm_eps=1e-5),
        },
        sample_images,
    ),
    "mobilenet_v3": (
        {
            "timm": use_timm("mobilenetv3_small_100", bn_eps=1e-3),
            "torchvision": use_torchvision(vision.mobilenet_v3_small),
        },
        sample_images,
    ),
    "efficientnet": (
        {"timm": use_timm("efficientnet_b0"), "torchvision": use_torchvision(vision.efficientnet_b0)},
        sample_images,
    ),
    "regnet": (
        {
            "timm": use_timm("regnety_008_tv"),
            "torchvision": use_torchvision(vision.regnet_y_800mf),
            "transformers": use_classifier(
                "RegNet", depths=[1, 3, 8, 2], hidden_sizes=[64, 144, 320, 784], groups_width=16
            ),
        },
        sample_images,
    ),
    "convnext": (
        {
            "timm": use_timm("convnext_tiny", dims=STAGE_WIDTHS, depths=STAGE_DEPTHS),
            "timm_1x1": use_timm("convnext_atto", dims=STAGE_WIDTHS, depths=STAGE_DEPTHS),
            "torchvision": build_torchvision_convnext,
            "transformers": use_classifier("ConvNext", **CONVNEXT),
        },
        sample_images,
    ),
    "convnext_v2": (
        {
            "timm": use_timm("convnextv2_tiny", dims=STAGE_WIDTHS, depths=STAGE_DEPTHS),
            "transformers": use_classifier("ConvNextV2", **CONVNEXT),
        },
        sample_images,
    ),
    "poolformer": (
        {
            "timm": use_timm("poolformer_s12"),
            "transformers": use_classifier("PoolFormer"),
        },
        partial(sample_images, 32),
    ),
    "bit": (
        {
            "timm": use_timm("resnetv2_50x1_bit"),
            "transformers": use_classifier("Bit"),
        },
        sample_images,
    ),
    "vit": (
        {
            "timm": use_timm("vit_tiny_patch16_224", **TIMM_VIT),
            "torchvision": use_torchvision(vision.VisionTransformer, 32, 8, 2, HEAD_COUNT, WIDTH, 4 * WIDTH),
            "transformers": use_classifier("ViT", **VIT),
        },
        sample_images,
    ),
    "deit": (
        {
            "timm": use_timm("deit_tiny_distilled_patch16_224", **TIMM_VIT),
            "transformers": use_transformers("DeiTForImageClassificationWithTeacher", num_labels=CLASS_COUNT, **VIT),
        },
        sample_images,
    ),
    "beit": (
        {
            "timm": use_timm("beit_base_patch16_224", **TIMM_VIT),
            "transformers": use_classifier("Beit", use_relative_position_bias=True, **VIT),
        },
        sample_images,
    ),
    "dinov2": (
        {
            "timm": partial(timm.create_model, "vit_small_patch14_dinov2", global_pool="", **TIMM_VIT),
            "transformers": use_transformers("Dinov2Model", use_mask_token=False, **VIT),
        },
        sample_images,
    ),
    "clip_vision": (
        {
            "timm": build_timm_clip,
            "transformers": use_transformers(
                "CLIPVisionModelWithProjection", **{**VIT, "layer_norm_eps": 1e-5}, projection_dim=CLASS_COUNT
            ),
        },
        sample_images,
    ),
    "swin": (
        {
            "timm": use_timm("swin_tiny_patch4_window7_224", **TIMM_SWIN),
            "torchvision": use_torchvision(vision.SwinTransformer, **TORCHVISION_SWIN),
            "transformers": use_classifier("Swin", **HF_SWIN),
        },
        sample_images,
    ),
    "swin_v2": (
        {
            "timm": use_timm("swinv2_tiny_window8_256", **TIMM_SWIN),
            "torchvision": build_torchvision_swin_v2,
            "transformers": use_classifier("Swinv2", **{**HF_SWIN, "pretrained_window_sizes": [0, 0]}),
        },
        sample_images,
    ),
    "bert_layers": (
        {"torch": build_torch_encoder, "transformers": build_bert_encoder},
        partial(sample_features, 7, WIDTH),
    ),
    "bart_decoder": (
        {"torch": build_torch_decoder, "transformers": BartDecoderLayers},
        lambda: sample_features(7, WIDTH) + sample_features(5, WIDTH),
    ),
    "bert": (
        {
            "bert": use_transformers("BertForMaskedLM", **BIDIRECTIONAL),
            "electra": use_transformers("ElectraForMaskedLM", embedding_size=WIDTH, **BIDIRECTIONAL),
        },
        sample_tokens,
    ),
    "gpt2": (
        {
            "gpt2": use_transformers("GPT2LMHeadModel", **GPT),
            "bigcode": use_transformers("GPTBigCodeForCausalLM", multi_query=False, **GPT),
            "torch": TorchLanguageModel,
        },
        sample_tokens,
    ),
    "gptj": (
        {
            "gptj": use_transformers("GPTJForCausalLM", **GPTJ),
            "codegen": use_transformers("CodeGenForCausalLM", **GPTJ),
        },
        sample_tokens,
    ),
    "llama": (
        {
            "llama": use_decoder("Llama", **LLAMA),
            "phi3": use_decoder("Phi3", **LLAMA),
            "helium": use_decoder("Helium", **LLAMA),
        },
        sample_tokens,
    ),
    "partial_rotary": (
        {
            "phi3": use_decoder("Phi3", 0.5, **{**LLAMA, "hidden_size": 64, "head_dim": 16}),
            "glm": use_decoder("Glm", 0.5, attention_bias=False, **{**LLAMA, "hidden_size": 64, "head_dim": 16}),
        },
        sample_tokens,
    ),
    "neox": (
        {
            "neox": use_decoder("GPTNeoX", **DECODER, use_parallel_residual=False),
            "starcoder2": use_decoder("Starcoder2", **DECODER, num_key_value_heads=HEAD_COUNT, hidden_act="gelu"),
        },
        sample_tokens,
    ),
    "t5": (
        {
            "t5": use_transformers("T5EncoderModel", feed_forward_proj="gated-gelu", **T5),
            "mt5": use_transformers("MT5EncoderModel", **T5),
        },
        sample_tokens,
    ),
    "whisper": ({"torch": TorchSpeechEncoder, "transformers": build_whisper_encoder}, partial(sample_features, 8, 20)),
    "wav2vec2": (
        {"wav2vec2": use_transformers("Wav2Vec2Model", **SPEECH), "hubert": use_transformers("HubertModel", **SPEECH)},
        partial(sample_features, 100),
    ),
    "spectrogram_vit": (
        {
            "timm": build_spectrogram_vit,
            "transformers": use_transformers(
                "ASTModel", **VIT, num_mel_bins=16, max_length=24, frequency_stride=8, time_stride=8
            ),
        },
        partial(sample_features, 24, 16),
    ),
    "lstm": (
        {"fused": partial(nn.LSTM, 8, 8, batch_first=True), "cell": UnrolledLstm},
        partial(sample_features, 5, 8),
    ),
}

PAIRS = {
    f"{family}-{source}-into-{target}": ImplementationPair(builders[source], builders[target], sample_inputs)
    for family, (builders, sample_inputs) in FAMILIES.items()
    for source in builders
    for target in builders
    if source != target
}
