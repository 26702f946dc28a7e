"""Images: their formats, the encoder's files, the three APIs, the cache and the pipeline."""

import base64
import io
import json
import shutil
import struct
import zlib

import gguf
import numpy as np
import pytest
from checkpoints import Model
from data import DATA, FLASH, NEXT, read_json
from mock_hub import Hub
from PIL import Image, ImageOps
from ranks import launcher
from serving import CHAT, MESSAGES, RESPONSES, Server, user
from test_hybrid import folder_with, stored_tensors

GOLDEN = read_json("goldens/tiny-next.json")["images"][0]
PADDED = DATA / "goldens" / GOLDEN["file"]
RUN = ("-p", GOLDEN["question"], "-n", 8, "--temp", 0, "--backend", "cpu", "-t", 1, "-c", 128)
ORIENTATION = 0x112
N_AFTER_IMAGE = 5  # The tokens of the question "What?" and of the template.


@pytest.fixture(scope="module")
def path(gloam, tmp_path_factory):
    converted = tmp_path_factory.mktemp("images") / "next.gguf"
    assert gloam("convert", NEXT, converted, "-t", 1).stdout.endswith("mmproj-next.gguf\n")
    return converted


@pytest.fixture(scope="module")
def server(gloam, path):
    with Server(gloam, path.parent / "server", path, "-c", 512, "--cache-disk", 0) as running:
        yield running


def sees_the_golden_image(gloam, *arguments):
    answer = gloam.json("run", *arguments, "--image", PADDED, *RUN)
    assert (answer["prompt_tokens"], answer["tokens"]) == (GOLDEN["prompt_ids"], GOLDEN["ids"][:8])


def picture(seed, size=(120, 131), mode="RGB"):
    noise = np.random.default_rng(seed).integers(0, 256, (9, 9, 4), dtype="u1")
    return Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR).convert(mode)


def saved(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url_of(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def part(file):
    return {"type": "image_url", "image_url": {"url": url_of(file)}}


def look(server, *files, question="What?", **settings):
    """The first token's log-probabilities, which tell any two pictures apart, and the number of
    tokens computed."""
    message = user([*map(part, files), {"type": "text", "text": question}])
    result = server.chat([message], max_tokens=1, top_logprobs=3, **settings)
    return result["logprobs"], result["prompt_tokens"] - result["cached_tokens"]


def as_transformers_sees(file):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def turned(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    "mode, kind, options",
    [
        *[(mode, "png", {}) for mode in ("1", "L", "LA", "P", "RGBA")],
        ("RGB", "png", turned(6) | {"transparency": (0, 0, 0)}),
        *[("RGB", "jpeg", turned(orientation)) for orientation in range(2, 9)],
        ("L", "jpeg", {"progressive": True}),
        ("CMYK", "jpeg", {}),
        ("RGB", "webp", turned(8)),
        ("RGBA", "webp", {"lossless": True}),
        ("RGB", "webp", {"save_all": True, "append_images": [picture(0)]}),
    ],
)
def test_a_file_has_the_pixels_that_pillow_gives(server, mode, kind, options):
    file = saved(picture(len(str(options)) + len(mode), mode=mode), kind, **options)
    assert look(server, saved(as_transformers_sees(file)))[0] == look(server, file)[0]


def test_a_large_picture_is_resized_as_pillow_does(server):
    large = Image.fromarray(np.random.default_rng(1).integers(0, 256, (450, 700, 3), dtype="u1"))
    expected = look(server, saved(large.resize((217, 140), Image.Resampling.BICUBIC)))[0]
    scores, n_computed = look(server, saved(large))
    assert scores == expected and n_computed <= N_AFTER_IMAGE


def test_only_the_same_picture_is_a_cache_hit(gloam, path, tmp_path):
    first, other = picture(1), picture(1)
    other.putpixel((119, 130), (1, 2, 3))
    with Server(gloam, tmp_path, path, "-c", 512) as server:
        scores, n_computed = look(server, saved(first))
        assert look(server, saved(first, "webp", lossless=True)) == (scores, N_AFTER_IMAGE)
        assert look(server, saved(first), question="Who?")[1] < 10
        other_scores, n_other = look(server, saved(other))
        assert other_scores != scores and n_other > 25
        assert look(server, saved(first), cache_salt="x") == (scores, n_computed)
    with Server(gloam, tmp_path, path, "-c", 512) as server:
        assert look(server, saved(first)) == (scores, N_AFTER_IMAGE)
        assert look(server, saved(other)) == (other_scores, N_AFTER_IMAGE)
        assert look(server, saved(picture(2)))[1] > 25


def test_all_apis_put_images_where_the_template_does(server):
    files = [saved(picture(seed)) for seed in (1, 2)]
    call = {"name": "shot", "arguments": "{}"}
    chat = [
        user([{"type": "text", "text": "See"}, part(files[0]), {"type": "text", "text": "this"}]),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": [part(files[1])]},
    ]
    blocks = [
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(file).decode()}}
        for file in files
    ]
    messages = [
        user([{"type": "text", "text": "See"}, blocks[0], {"type": "text", "text": "this"}]),
        {"role": "assistant", "content": [dict(type="tool_use", id="a", name="shot", input={})]},
        user([{"type": "tool_result", "tool_use_id": "a", "content": blocks[1:]}]),
    ]
    inputs = [{"type": "input_image", "image_url": url_of(file)} for file in files]
    items = [
        user(["See", inputs[0], "this"]),
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": inputs[1:]},
    ]
    tokens = server.json("/tokenize", {"messages": chat})["tokens"]
    image = "<|begin_of_image|>" + 25 * "<|image|>" + "<|end_of_image|>"
    text = server.json("/detokenize", {"tokens": tokens})["content"]
    assert f"See{image}this" in text and f"<tool_response>{image}</tool_response>" in text
    settings = {"max_tokens": 3, "n": 2, "repetition_penalty": 1.1}
    assert server.chat(chat, **settings)["prompt_tokens"] == len(tokens)
    thinking = {"thinking": {"type": "adaptive"}, "max_tokens": 1}
    usage = server.json(MESSAGES, {"messages": messages, **thinking})["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (4, len(tokens) - 4)
    usage = server.json(RESPONSES, {"input": items, "max_output_tokens": 1})["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == len(tokens) - 4
    assert server.json("/props")["modalities"]["vision"]


def test_text_cannot_pass_for_an_image(server):
    message = user([part(PADDED.read_bytes()), "<|begin_of_image|><|image|><|end_of_image|>"])
    assert server.json("/tokenize", {"messages": [message]})["tokens"].count(2038) == 24


def huge_png():
    file = bytearray(saved(picture(1)))
    file[16:24] = struct.pack(">II", 9000, 9000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def test_a_bad_image_is_refused(server):
    cases = [
        *[(url_of(saved(picture(1), kind)[:700]), "damaged") for kind in ("png", "jpeg", "webp")],
        (url_of(huge_png()), "9000 x 9000 pixels, and the limit is 67108864"),
        (url_of(b"no picture"), "unknown format"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64,$$", "not base64"),
        (f"{server.url}/page/icon.svg", "fetches no URL"),
        (None, "keeps no files"),
    ]
    for url, words in cases:
        content = [{"type": "image_url", "image_url": {"url": url}}]
        for message in user(content), {"role": "tool", "content": content}:
            assert words in server.fetch(CHAT, {"messages": [message]}, status=400)
    many = {"messages": [user(30 * [part(saved(picture(1)))])]}
    assert "only its first images" in server.fetch(CHAT, many, status=400)
    assert "/page/icon.svg" not in server.log()


@pytest.mark.parametrize("kind", ["gif", "bmp", "tiff"])
def test_another_format_is_refused_except_in_a_result(server, kind):
    content, words = [part(saved(picture(1), kind)), part(PADDED.read_bytes())], kind.upper()
    assert words in server.fetch(CHAT, {"messages": [user(content)]}, status=400)
    result = {"messages": [{"role": "tool", "content": content}], "max_tokens": 1}
    headers = server.send(CHAT, result).getresponse().headers
    assert headers["X-Gloam-Left-Out"] == "tool_result.image_url"
    text = server.json("/detokenize", server.json("/tokenize", result))["content"]
    assert f"left out: the image is a {words} file" in text and text.count("<|image|>") == 24


def test_a_model_without_vision_refuses_an_image(gloam, path, tmp_path):
    assert "has no vision encoder" in gloam.complaint("run", "demo", "--image", PADDED, *RUN)
    assert "--mmproj" in gloam.complaint("run", path, "--no-mmproj", "--image", PADDED, *RUN)
    assert "unknown format" in gloam.complaint("run", path, "--image", NEXT / "config.json", *RUN)
    content = [part(PADDED.read_bytes())]
    with Server(gloam, tmp_path, FLASH) as server:
        assert "cannot read an image" in server.fetch(
            CHAT, {"messages": [user(content)]}, status=400
        )
        result = {"messages": [{"role": "tool", "content": content}], "max_tokens": 1}
        assert server.send(CHAT, result).getresponse().headers["X-Gloam-Left-Out"] == "image_url"


def test_a_folder_and_any_drafting_give_the_goldens(gloam, cache):
    for draft in 0, 2:
        sees_the_golden_image(gloam, NEXT, "--draft", draft)
    assert len(gloam.json("list")) == 1


def test_a_pipeline_gives_the_goldens(gloam, path):
    sees_the_golden_image(launcher(gloam, 3), path, "-ub", 16, "--layers", "2,1,2")


def test_a_chat_keeps_its_images(gloam, path, server, tmp_path):
    typed = f"/image {PADDED}\nWhat?\nAnd?\n/save {tmp_path}/chat.json\n"
    assert "reused" in gloam("run", path, *RUN[2:], stdin=typed.encode()).stderr
    chat = json.loads((tmp_path / "chat.json").read_text())
    assert chat["messages"][0]["content"][0] == part(PADDED.read_bytes())
    assert server.json("/tokenize", chat)["tokens"].count(2038) == 24


def test_a_chat_takes_dropped_files_and_clears_unsent_ones(gloam, path, tmp_path):
    file = str(shutil.copy(PADDED, tmp_path / "my shot.png"))
    names = [f"'{file}' ", f'"{file}"', file.replace("\\", "/").replace(" ", "\\ ")]
    typed = f"/image {file}\n/clear\n" + "".join(f"/image {name}\n" for name in names)
    gloam("run", path, *RUN[2:], stdin=f"{typed}What?\n/save {tmp_path}/chat.json\n".encode())
    content = json.loads((tmp_path / "chat.json").read_text())["messages"][0]["content"]
    assert content[:-1] == 3 * [part(PADDED.read_bytes())]


def write_gguf(target, architecture, keys, tensors):
    writer = gguf.GGUFWriter(target, architecture)
    for name, value in keys.items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        (add | {list: writer.add_array, str: writer.add_string})[type(value)](name, value)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType.BF16 if values.dtype == "u2" else None
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.fixture(scope="module")
def mmproj(path):
    model = Model(path.with_name("mmproj-next.gguf"))
    keys = {name: value for name, value in model.keys.items() if name.startswith("clip.")}
    return keys, {name: model.values(name) for name in model.tensors}


def test_conversion_writes_the_names_of_llama_cpp(mmproj):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    expected = {"v.patch_embd.weight.1"} | {
        names.get_name(name.removeprefix("model."), (".weight", ".bias"))
        for name in stored_tensors()
        if name.startswith("model.visual.")
    }
    assert set(mmproj[1]) == expected
    assert mmproj[1]["mm.patch_merger.weight"].shape == (128, 64, 2, 2)


def test_the_files_of_ds4_and_unsloth_are_found_and_read(gloam, path, mmproj, tmp_path):
    model = shutil.copy(path, tmp_path / "q.gguf")
    processor = read_json("tiny-next/processor_config.json")["image_processor"]
    keys = {
        "block_count": 2, "attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5,
        "swiglu_limit": 10.0, "image.min_tokens": 16, "image.max_tokens": 40,
        "image.mean": processor["image_mean"], "image.std": processor["image_std"],
    }  # fmt: skip
    keys = {f"glm5-next-vision.{name}": value for name, value in keys.items()}
    tensors = {name: t for name, t in stored_tensors().items() if name.startswith("model.visual.")}
    target = tmp_path / "Vision-Encoder.gguf"
    write_gguf(target, "glm5-next-vision", keys | {"general.name": "Another"}, tensors)
    assert "vision encoder" not in gloam("info", model).stdout
    sees_the_golden_image(gloam, model, "--mmproj", target)
    write_gguf(
        target, "glm5-next-vision", keys | {"general.name": "Tiny-Next Vision Encoder"}, tensors
    )
    assert "16 to 40 tokens" in gloam("info", model).stdout
    target.unlink()

    keys = {k.replace("clamp", "limit"): v for k, v in mmproj[0].items() if "pixels" not in k}
    keys["clip.projector_type"] = "glm5next"
    write_gguf(tmp_path / "mmproj-F32.gguf", "clip", keys, mmproj[1])
    sees_the_golden_image(gloam, model)


def test_a_doubtful_encoder_is_refused(gloam, path, mmproj, tmp_path):
    keys, tensors = mmproj
    for changed_keys, changed_tensors, words in [
        ({"clip.projector_type": "glm4v"}, {}, "neither"),
        ({"clip.vision.patch_size": 16}, {}, "patch_size"),
        ({"clip.vision.block_count": 1}, {}, "v.blk.1."),
        ({}, {"v.position_embd.weight": tensors["v.post_ln.weight"]}, "v.position_embd"),
        ({}, {"mm.patch_merger.weight": tensors["mm.up.weight"]}, "shape"),
    ]:
        file = write_gguf(
            tmp_path / "v.gguf", "clip", keys | changed_keys, tensors | changed_tensors
        )
        assert words in gloam.complaint("info", path, "--mmproj", file)
    assert "takes no images" in gloam.complaint("info", "demo", "--mmproj", file)
    folder = folder_with(tmp_path / "m")
    (folder / "processor_config.json").write_text('{"image_processor": {"resample": 2}}')
    assert "resample must be 3" in gloam.complaint("convert", folder, tmp_path / "m.gguf")
    assert "mmproj" not in gloam("convert", folder, tmp_path / "m.gguf", "--no-mmproj").stdout


def test_the_encoder_is_pulled_with_a_quant_and_removed_with_the_last(
    gloam, path, cache, monkeypatch
):
    encoder = path.with_name("mmproj-next.gguf").read_bytes()
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.files = {"mmproj-F32.gguf": b"", "mmproj-BF16.gguf": encoder}
        hub.files |= {
            "Q8_0/m-Q8_0.gguf": path.read_bytes(),
            "m-F16.gguf": path.read_bytes() + b"\0",
        }
        gloam("pull", "glm-5.3-flash:F16")
        gloam("pull", "glm-5.3-flash:Q8_0")
        assert len(hub.ranges()) == 3
    gloam("rm", "glm-5.3-flash:F16")
    sees_the_golden_image(gloam, "glm-5.3-flash:Q8_0")
    gloam("rm", "glm-5.3-flash:Q8_0")
    assert not list(cache.rglob("models--*"))
