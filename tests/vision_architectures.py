"""The timm and torchvision architectures of the sweeps, as "timm/NAME" and "torchvision/NAME"."""

import random
import warnings

import pytest

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")

# A seeded choice of up to two small members from each family of timm 1.1 that has one under 200M parameters.
TIMM_NAMES = """
    beit_base_patch16_224 botnet26t_256 cait_xxs24_384 cait_xxs36_224 coat_mini coat_small coatnet_nano_rw_224
    coatnet_rmlp_nano_rw_224 convit_small convit_tiny convmixer_1024_20_ks9_p14 convmixer_768_32 convnext_atto
    convnext_atto_ols cpubone_nano cpubone_s0 crossvit_small_240 crossvit_tiny_240 csatv2 csatv2_21m cspnext_m
    cspnext_s cspresnet50 cspresnext50 davit_tiny deit_small_patch16_224 deit_tiny_distilled_patch16_224 densenet169
    densenetblur121d dla60 dla60_res2next dpn48b dpn68 edgenext_small edgenext_xx_small efficientformer_l1
    efficientformer_l3 efficientformerv2_s0 efficientformerv2_s1 efficientvim_m1 efficientvim_m3 efficientvit_b0
    efficientvit_b2 efficientvit_m1 efficientvit_m2 emo_1m emo_5m ese_vovnet19b_slim_dw eva02_small_patch14_224
    eva02_tiny_patch14_224 fasternet_s fasternet_t0 fastvit_t12 fastvit_t8 focalnet_tiny_lrf focalnet_tiny_srf
    gcvit_tiny gcvit_xxtiny gemma4_vit_167m ghostnet_050 ghostnet_100 hardcorenas_b hardcorenas_c hgnet_small
    hgnet_tiny hiera_tiny_224 hrnet_w18_small hrnet_w18_small_v2 iformer_s iformer_t inception_next_atto
    inception_next_tiny inception_resnet_v2 inception_v3 inception_v4 lcnetv2_large lcnetv2_small legacy_seresnet18
    legacy_seresnet50 legacy_xception levit_128 levit_192 lowformer_b0 lowformer_b1 mambaout_femto mambaout_tiny
    mixer_s16_224 mixer_s32_224 mnasnet_050 mnasnet_140 mobilenetv3_large_100 mobilenetv3_small_050 mobilenetv5_base
    mobilevit_s mobilevit_xs mvitv2_tiny naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small nfnet_l0
    pit_xs_224 pit_xs_distilled_224 pnasnet5large poolformer_s24 poolformer_s36 pvt_v2_b0 pvt_v2_b1 qwen3_vit_88m
    rdnet_tiny regnetx_040 repghostnet_050 repghostnet_100 repvgg_a0 repvgg_b0 repvit_m1_0 repvit_m2
    res2net50_26w_4s res2next50 resnest14d resnest26d resnet50 resnetv2_50 resnetv2_50x1_bit rexnet_100 rexnet_150
    sam2_hiera_tiny samvit_base_patch16 sebotnet33ts_256 selecsls42b selecsls60 sequencer2d_s seresnet50 shvit_s1
    shvit_s3 skresnet18 skresnet34 starnet_s050 starnet_s150 swiftformer_s swiftformer_xs swin_s3_tiny_224
    swin_tiny_patch4_window7_224 swinv2_cr_tiny_224 swinv2_cr_tiny_384 swinv2_tiny_window16_256
    swinv2_tiny_window8_256 tiny_vit_11m_224 tiny_vit_5m_224 tinynext_m tinynext_t tnt_s_legacy_patch16_224
    tnt_s_patch16_224 tresnet_m twins_pcpvt_small twins_svt_small vgg11 visformer_tiny vit_relpos_small_patch16_224
    vit_small_patch32_224 vit_srelpos_small_patch16_224 vit_tiny_patch16_224 vit_tiny_r_s16_p8_224
    vit_tiny_r_s16_p8_384 vitamin_small_224 volo_d1_224 volo_d1_384 vovnet39a xception41 xcit_nano_12_p16_384
    xcit_tiny_12_p16_224
""".split()  # noqa: SIM905
TORCHVISION_NAMES = torchvision.models.list_models(torchvision.models)  # all classification architectures
ARCHITECTURES = [f"timm/{name}" for name in TIMM_NAMES] + [f"torchvision/{name}" for name in TORCHVISION_NAMES]

_SMALL_TORCHVISION_NAMES = ["mnasnet0_5", "mobilenet_v2", "regnet_y_400mf", "shufflenet_v2_x0_5", "squeezenet1_1"]
SAMPLE = {
    *(f"timm/{name}" for name in random.Random(0).sample(TIMM_NAMES, 4)),
    *(f"torchvision/{name}" for name in random.Random(0).sample(_SMALL_TORCHVISION_NAMES, 2)),
}


def get_test_id(architecture):
    """Return the test id of `architecture`. Only ids with "sample" run, unless -m names all_architectures."""
    return f"{architecture}-sample" if architecture in SAMPLE else architecture


def build_model(architecture, **arguments):
    library, name = architecture.split("/")
    if library == "timm":
        return timm.create_model(name, **arguments)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about the default of init_weights
        return torchvision.models.get_model(name, **arguments)


def get_head_name(model):
    """Return the name of the last layer of the classifier."""
    if hasattr(model, "get_classifier"):
        classifier = model.get_classifier()
        classifier = classifier[0] if isinstance(classifier, tuple) else classifier
        for name, module in model.named_modules():
            if module is classifier and list(module.parameters()):
                return name
    last_parameter_name = list(dict(model.named_parameters()))[-1]
    return last_parameter_name.rpartition(".")[0]
