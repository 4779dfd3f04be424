"""The cases of the file benchmarks. Each is a command line and the shortest good script that does the same."""

PRELUDE = "import torch; from safetensors.torch import load_file as load, save_file as save\n"
LOAD_A = "a = load('a.safetensors')\n"
LOAD_B = "b = load('b.safetensors')\n"
LOAD_PTH = "a = torch.load('a.pth', mmap=True)\n"
SAVE = "\nsave(a, 'out.safetensors')"
OUTPUT_OPTION = "-o out.safetensors"
RENAME = "a = {k.removeprefix('model.'): v for k, v in a.items()}"
EMBEDDING = "'model.decoder.embed_tokens.weight'"
LAYER = "model.encoder.layers.3"
COPY_LAYER = f"a.update({{k: v for k, v in b.items() if k.startswith('{LAYER}.')}})"
DIFF = """
for k, x in a.items():
    if not torch.equal(x, y := b[k]):
        print(k, (x - y).abs().max(), (x - y).norm() / x.norm(), torch.cosine_similarity(x.flatten(), y.flatten(), 0))
"""
DEQUANTIZE = """
a = load('fp8.safetensors')
for k in [k for k in a if k + '_scale_inv' in a]:
    w, s = a[k].float(), a.pop(k + '_scale_inv')
    a[k] = w.view(len(s), 128, -1, 128).mul_(s[:, None, :, None]).view(w.shape).bfloat16()
"""
RESIZE_STATE = """
a = torch.load('training.pth', mmap=True)
w, state = a['model'][K], a['optimizer']['state'][list(a['model']).index(K)]
a['model'][K] = torch.cat([w, w.mean(0).expand(40, -1)])
state.update({k: torch.cat([v, v.new_zeros(40, 1024)]) for k, v in state.items() if v.ndim})
torch.save(a, 'out.pth')
""".replace("K", EMBEDDING)

MAIN_CASES = {
    "`inspect`, .pth": ("inspect a.pth", LOAD_PTH + "for k, v in a.items(): print(k, v.shape, v.dtype)"),
    "`rename`, safetensors": (f"rename model '' a.safetensors {OUTPUT_OPTION}", LOAD_A + RENAME + SAVE),
    "`convert` from .pth": (f"convert a.pth {OUTPUT_OPTION}", LOAD_PTH + SAVE),
    "`rename`, .pth to .pth": ("rename model '' a.pth -o out.pth", LOAD_PTH + RENAME + "\ntorch.save(a, 'out.pth')"),
    "`merge`": (
        f"merge b.safetensors a.safetensors {OUTPUT_OPTION}",
        LOAD_A + LOAD_B + "a = {k: v.lerp(b[k], 0.5) for k, v in a.items()}" + SAVE,
    ),
    "`cast bf16`": (
        f"cast bf16 a.safetensors {OUTPUT_OPTION}",
        LOAD_A + "a = {k: v.bfloat16() for k, v in a.items()}" + SAVE,
    ),
    "`cast bf16` of FP8 in blocks": (f"cast bf16 fp8.safetensors {OUTPUT_OPTION}", DEQUANTIZE + SAVE),
    "`diff`, all changed": ("diff a.safetensors b.safetensors", LOAD_A + LOAD_B + DIFF),
    "`diff`, none changed": ("diff a.safetensors a.pth", LOAD_PTH + "b = load('a.safetensors')" + DIFF),
}


def build_map_script(pattern, expression):
    return LOAD_A + f"a = {{k: {expression} if {pattern!r} in k else v for k, v in a.items()}}" + SAVE


def build_cast_case(source, dtype):
    return (
        f"cast {dtype} {source}.safetensors {OUTPUT_OPTION}",
        f"a = {{k: v.to(torch.{dtype}) for k, v in load('{source}.safetensors').items()}}" + SAVE,
    )


def build_merge_case(source):
    script = f"a, b = load('{source}.safetensors'), load('{source}.safetensors')\n"
    script += "a = {k: v.lerp(b[k], 0.5) for k, v in a.items()}"
    return f"merge {source}.safetensors {source}.safetensors {OUTPUT_OPTION}", script + SAVE


OTHER_CASES = {
    "`check`": ("check a.pth", LOAD_PTH + "print([k for k, v in a.items() if not v.isfinite().all()])"),
    "`inspect --stats`": (
        "inspect --stats a.safetensors",
        LOAD_A
        + "for k, v in a.items():\n"
        + "    print(k, v.mean(), v.std(), v.aminmax(), v.histc(12), (v == 0).sum(), v.isnan().sum())",
    ),
    "`average` of 3": (
        f"average a.safetensors b.safetensors a.pth {OUTPUT_OPTION}",
        LOAD_A
        + LOAD_B
        + "c = torch.load('a.pth', mmap=True)\na = {k: (v + b[k] + c[k]) / 3 for k, v in a.items()}"
        + SAVE,
    ),
    "`keep`": (
        f"keep model.encoder a.safetensors {OUTPUT_OPTION}",
        LOAD_A + "a = {k: v for k, v in a.items() if '.encoder.' in k}" + SAVE,
    ),
    "`copy` of a layer": (
        f"copy b.safetensors --only {LAYER} a.safetensors {OUTPUT_OPTION}",
        LOAD_A + LOAD_B + COPY_LAYER + SAVE,
    ),
    "`reinit`": (
        f"reinit --init '*.fc1.weight' normal a.safetensors {OUTPUT_OPTION}",
        build_map_script("fc1.weight", "torch.randn_like(v)"),
    ),
    "`pick`": (
        f"pick '*.fc2.weight' 0..99,2000..3000 --dim 1 a.safetensors {OUTPUT_OPTION}",
        build_map_script("fc2.weight", "v[:, [*range(100), *range(2000, 3001)]]"),
    ),
    "`resize`": (
        f"resize {EMBEDDING} 50304 a.safetensors {OUTPUT_OPTION}",
        build_map_script("embed_tokens", "torch.cat([v, v.mean(0).expand(40, -1)])"),
    ),
    "`resize`, with Adam's state": (f"resize model.{EMBEDDING} 50304 training.pth -o out.pth", RESIZE_STATE),
    "`permute`": (
        f"permute '*.fc{{1,2}}.weight' 1,0 a.safetensors {OUTPUT_OPTION}",
        LOAD_A + "a = {k: v.T.contiguous() if '.fc' in k and v.ndim == 2 else v for k, v in a.items()}" + SAVE,
    ),
    "`split`": (
        f"split '*.fc2.weight' '*.fc2.{{x,y}}' --dim 1 a.safetensors {OUTPUT_OPTION}",
        LOAD_A + "for k in [k for k in a if 'fc2.w' in k]: a[k + 'x'], "
        "a[k + 'y'] = (p.contiguous() for p in a.pop(k).chunk(2, 1))" + SAVE,
    ),
    "`concat`": (
        f"concat '*.{{q,k,v}}_proj' '*.qkv' a.safetensors {OUTPUT_OPTION}",
        LOAD_A + "for k in [k for k in a if 'q_proj' in k]: a[k + 'kv'] = torch.cat([a.pop(k.replace('q_p', "
        "n + '_p')) for n in 'qkv'])" + SAVE,
    ),
    "`merge-lora`": (
        f"merge-lora adapter a.safetensors {OUTPUT_OPTION}",
        LOAD_A + "d = load('adapter/adapter_model.safetensors')\nfor k in d:\n if '_A' in k: a[k.replace('.lora_A', "
        "'')] += 2 * d[k.replace('_A', '_B')] @ d[k]" + SAVE,
    ),
    "`snapshot`": ("snapshot s a.safetensors --store out", LOAD_A + SAVE),
    "`restore` of a layer": (
        f"restore b --store store --only {LAYER} a.safetensors {OUTPUT_OPTION}",
        LOAD_A + LOAD_B + COPY_LAYER + SAVE,
    ),
    "`convert` from legacy": (f"convert legacy.pth {OUTPUT_OPTION}", "a = torch.load('legacy.pth')" + SAVE),
    "`convert` from DCP": (
        "convert dcp -o out.pth",
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save as f; f('dcp', 'out.pth')",
    ),
    "`cast` fp32 to fp16": build_cast_case("a", "float16"),
    "`cast` fp16 to bf16": build_cast_case("fp16", "bfloat16"),
    "`cast` bf16 to fp32": build_cast_case("bf16", "float32"),
    "`cast` bf16 to fp8": build_cast_case("bf16", "float8_e4m3fn"),
    "`merge`, fp16": build_merge_case("fp16"),
    "`merge`, bf16": build_merge_case("bf16"),
    "`cast`, one file of 0.3 MB": (
        f"cast bf16 small/0.pth {OUTPUT_OPTION}",
        "a = {k: v.bfloat16() for k, v in torch.load('small/0.pth').items()}" + SAVE,
    ),
    "`cast`, 200 such files": (
        f"cast bf16 {' '.join(f'small/{n}.pth' for n in range(200))} -o 'out/{{stem}}.safetensors'",
        "for n in range(200): save({k: v.bfloat16() for k, v in torch.load(f'small/{n}.pth').items()}, "
        "f'out{n}.safetensors')",
    ),
}
