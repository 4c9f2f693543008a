"""What a request means to each pipeline, and what is refused, with no weights at hand."""

import diffusers
import numpy as np
import pytest
from PIL import Image

from surestep.generation.messages import RequestError
from surestep.generation.request import Request, parse_argument, parse_lora
from surestep.generation.setup import Setup

UNET = {"unet": ["diffusers", "UNet2DConditionModel"]}
FLOW = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0}
PHOTO, MASK = Image.new("RGB", (100, 70), "red"), Image.new("L", (100, 70), 255)


@pytest.fixture
def prepare(weightless):
    """Gives the class that a request runs, its arguments, its scheduler and the notices."""

    def prepare(name, index=None, scheduler_config=None, **fields):
        if not hasattr(diffusers, f"{name}Pipeline"):
            pytest.skip(f"this diffusers has no {name}Pipeline")
        runner, notices = weightless(f"{name}Pipeline", scheduler=scheduler_config, **index or {}), []
        task, arguments, scheduler = runner._prepare(Request("", **{"prompt": "a"} | fields), notices.append)
        return task.cls.__name__.removesuffix("Pipeline"), arguments, scheduler, list(map(str, notices))

    return prepare


@pytest.mark.parametrize(
    ("name", "inputs", "chosen"),
    [
        ("Flux2Klein", "", "Flux2Klein"),
        ("Flux2Klein", "image", "Flux2Klein"),
        ("Flux2Klein", "image mask", "Flux2KleinInpaint"),
        ("FluxKontext", "", "FluxKontext"),
        ("FluxFill", "image mask", "FluxFill"),
        ("FluxControl", "image control_image", "FluxControlImg2Img"),
        ("QwenImage", "image", "QwenImageImg2Img"),
        ("ZImage", "image mask", "ZImageInpaint"),
        ("StableDiffusionXLImg2Img", "image mask", "StableDiffusionXLInpaint"),
        ("StableDiffusionControlNet", "image", "StableDiffusionControlNet"),
        ("StableDiffusionControlNet", "control_image", "StableDiffusionControlNet"),
        ("StableDiffusionControlNet", "image control_image", "StableDiffusionControlNetImg2Img"),
        ("LTX2", "image", "LTX2ImageToVideo"),
        ("WanVACE", "", "WanVACE"),
    ],
)
def test_the_inputs_pick_the_class(name, inputs, chosen, prepare):
    cls, arguments, *_ = prepare(name, **dict.fromkeys(inputs.split(), MASK))
    assert cls == chosen
    assert sum(isinstance(value, Image.Image) for value in arguments.values()) == len(inputs.split())


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("QwenImageEdit", {}, "needs image"),
        ("StableDiffusionXLImg2Img", {}, "needs image"),
        ("FluxFill", {"image": PHOTO}, "needs mask"),
        ("FluxControl", {}, "needs control_image"),
        ("StableDiffusionControlNet", {}, "needs control_image"),
        ("WanAnimate", {"image": PHOTO}, "needs pose_video"),
        ("Wan", {"image": PHOTO}, "takes no image"),
        ("CogVideoX", {"image": PHOTO}, "takes no image"),
        ("Flux", {"control_image": PHOTO}, "control_image needs controlnet"),
        ("Flux", {"mask": MASK}, "mask needs image"),
        ("Flux", {"strength": 0.5}, "strength needs image"),
        ("Flux", {"fps": 8.0}, "takes no fps"),
        ("Flux", {"image": PHOTO, "more_images": (PHOTO,)}, "takes only one image, not 2"),
        ("Flux", {"image": PHOTO, "mask": MASK.resize((70, 100))}, "not the shape of the 100x70 image"),
        ("Flux", {"image": PHOTO, "mask": Image.new("L", (100, 70))}, "mask is empty"),
        ("Flux", {"loras": (("gone.safetensors", 1.0),)}, "no such file"),
        ("Flux", {"arguments": {"true_cfg": 2}}, "did you mean true_cfg_scale"),
        ("Flux", {"arguments": {"height": 10**6}}, "use size"),
        ("Flux", {"arguments": {"output_type": "latent"}}, "has no argument 'output_type'"),
        ("Flux", {"arguments": {"guidance_scale": 2}, "guidance": 3.0}, "use guidance"),
        ("Flux", {"arguments": {"true_cfg_scale": "high"}}, "needs a number"),
        ("Flux2Klein", {"negative_prompt": "b"}, "takes no negative_prompt"),
        ("Flux2Klein", {"image": PHOTO, "strength": 0.5}, "takes no strength"),
        ("StableDiffusionXL", {"image": PHOTO, "steps": 2, "index": UNET}, "0.3, none of 2 steps would run"),
        ("Flux", {"scheduler": "euler-a", "scheduler_config": FLOW}, "takes euler, dpmpp-2m, unipc"),
        ("Flux", {"scheduler": "DDIMScheduler", "scheduler_config": FLOW}, "cannot be 'DDIMScheduler'"),
        ("Flux", {"flow_shift": 2.0, "scheduler_config": FLOW | {"use_dynamic_shifting": True}}, "shifts by"),
    ],
)
def test_what_a_model_cannot_do_is_named(name, fields, message, prepare):
    with pytest.raises(RequestError, match=message):
        prepare(name, **fields)


def test_several_images_are_references_or_a_last_frame(prepare):
    images = {"image": PHOTO, "more_images": (Image.new("RGB", (30, 90), "blue"),)}
    assert [image.size for image in prepare("Flux2", **images)[1]["image"]] == [(100, 70), (30, 90)]
    assert len(prepare("WanVACE", **images)[1]["reference_images"]) == 2
    arguments = prepare("WanImageToVideo", **images)[1]
    assert arguments["image"].size == arguments["last_image"].size == (832, 480)
    assert arguments["last_image"].getpixel((0, 0)) == (0, 0, 255)


def test_the_result_takes_the_size_of_its_image_within_reason(prepare):
    arguments = prepare("Flux", image=PHOTO, mask=MASK.resize((200, 140)))[1]
    assert (arguments["width"], arguments["height"]) == (96, 64)
    assert arguments["image"].size == arguments["mask_image"].size == (96, 64)
    _, arguments, _, notices = prepare("StableDiffusionXL", UNET, image=Image.new("RGB", (4096, 1280)))
    assert arguments["image"].size == (3656, 1144) and "scaled from 4096x1280" in notices[0]


def test_a_transparent_mask_is_repainted_where_it_is_transparent(prepare):
    holed = Image.new("RGBA", (32, 32), "white")
    holed.paste((0, 0, 0, 0), (0, 0, 16, 32))
    made = np.asarray(prepare("Flux", image=holed, mask=holed)[1]["mask_image"])
    assert made[0].tolist() == [255] * 16 + [0] * 16


def test_guidance_goes_to_the_argument_that_has_an_effect(prepare):
    arguments = prepare("QwenImage", guidance=3.0)[1]
    assert (arguments["true_cfg_scale"], arguments["negative_prompt"]) == (3.0, " ")
    assert (
        prepare("StableVideoDiffusion", prompt=None, image=PHOTO, guidance=2.0)[1]["max_guidance_scale"] == 2
    )
    assert "raise true_cfg_scale with set" in prepare("Flux", negative_prompt="b")[3][0]
    assert "raise guidance" in prepare("StableDiffusion", negative_prompt="b", guidance=1.0)[3][0]
    assert prepare("Flux", negative_prompt="b", arguments={"true_cfg_scale": 4})[3] == []


def test_a_flow_model_keeps_its_shift_under_another_scheduler(prepare):
    cls, changes = prepare("StableDiffusion3", None, FLOW, scheduler="unipc")[2]
    scheduler = cls.from_config(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).config, **changes)
    assert (scheduler.config.flow_shift, scheduler.config.prediction_type) == (3.0, "flow_prediction")
    cls, changes = prepare("Wan", None, {**scheduler.config, "_class_name": cls.__name__}, scheduler="euler")[
        2
    ]
    assert (cls, changes) == (diffusers.FlowMatchEulerDiscreteScheduler, {"shift": 3.0})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": 1001}, "steps must be at most 1000"),
        ({"frames": 10**400}, "frames must be at most 2048"),
        ({"count": 1025}, "count must be at most 1024"),
        ({"size": (8200, 8)}, "to 8192 a side"),
        ({"size": (8192, 8192), "count": 33}, "the limit is 2,147,483,648"),
        ({"prompt": "a" * 32001}, "32,001 characters"),
        ({"negative_prompt": "caf\udce9"}, "not valid UTF-8"),
        ({"guidance": float("nan")}, "guidance must be"),
        ({"strength": 1.5}, "strength must be at most 1"),
        ({"loras": (("a", 1.0), ("a", 0.5))}, "twice"),
        ({"loras": (("a", float("inf")),)}, "needs a scale"),
        ({"arguments": {"a": [[[[[[[[1]]]]]]]]}}, "nested more than 8"),
    ],
)
def test_limits_get_a_short_refusal(fields, message):
    with pytest.raises(RequestError, match=message) as refusal:
        Request("", **fields)
    assert len(str(refusal.value)) < 120


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "half"}, "fp16, bf16 or fp32"),
        ({"vram": "8"}, "such as 22GiB"),
        ({"vram": "auto", "device": "mps"}, "needs a CUDA GPU"),
    ],
)
def test_a_bad_setup_is_refused(fields, message):
    with pytest.raises(RequestError, match=message):
        Setup("", **fields)


def test_loras_and_arguments_are_read_as_people_type_them():
    texts = ["a.safetensors", "a.safetensors:-0,5", r"C:\loras\a.safetensors", r"C:\a:2"]
    assert list(map(parse_lora, texts)) == [(texts[0], 1), (texts[0], -0.5), (texts[2], 1), (r"C:\a", 2)]
    values = [parse_argument(f"key={text}")[1] for text in ("0.5", "False", "None", "[1, 2]", "a=b", '"7"')]
    assert values == [0.5, False, None, [1, 2], "a=b", "7"]
    with pytest.raises(RequestError, match="nested"):
        parse_argument("key=" + "[" * 10**5)
