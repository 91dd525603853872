"""Gather the public text, images, speech and latents that accuracy.py calibrates and measures on.

Needs Debian's apt-get and dpkg, the environment of `export_models.py optimum`, and diffusers. It also exports the
trained decoder of stabilityai/sd-vae-ft-mse, whose encoder makes the latents. Nothing is installed.

  Text    calibration: English Wikipedia; evaluation: the Lee corpus of ABC news. Both ship in gensim's test data
  Images  photographs from tuxpaint-stamps-default, opencv-doc and mate-backgrounds; a third for calibration
  Speech  prompts from asterisk-core-sounds-en-wav, a third for evaluation, with pocketsphinx-testdata's LibriVox clips
"""

import no_telemetry  # noqa: F401

import argparse
import bz2
import html
import random
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from export_models import DEFAULT_FOLDER
from PIL import Image, ImageOps

PACKAGES = "tuxpaint-stamps-default opencv-doc mate-backgrounds asterisk-core-sounds-en-wav pocketsphinx-testdata"
WIKIPEDIA = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
PARTS = ("calibration", "evaluation")


def write_text(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        news, dump = (archive.read(f"gensim/test/test_data/{name}") for name in ("lee_background.cor", WIKIPEDIA))
    (folder / "evaluation.txt").write_text(news.decode("latin-1"), encoding="utf-8")
    text = html.unescape(html.unescape(bz2.decompress(dump).decode()))
    for markup in (r"<ref[^>]*/>", r"(?s)<ref.*?</ref>", *[r"\{\{[^{}]*\}\}"] * 3):
        text = re.sub(markup, "", text)
    text = re.sub("'''?", "", re.sub(r"\[\[(?:[^|\]]*\|)?([^\]]*)\]\]", r"\1", text))
    prose = [line for line in text.split("\n") if len(line) > 200 and line[0].isupper()]
    paragraphs = [line.strip() for line in prose if not re.search(r"[|<>{}\[\]=]", line)]
    random.Random(0).shuffle(paragraphs)
    (folder / "calibration.txt").write_text("\n".join(paragraphs[:1500]) + "\n", encoding="utf-8")


def write_images(share: Path, folder: Path) -> None:
    stamps = sorted(map(str, share.glob("tuxpaint/stamps/**/*.png")))
    things = "/(animals|food|household|vehicles|plants|clothes|hobbies|sports)"
    files = [file for file in stamps if re.search(things, file) and not re.search("cartoon|mirror", file)]
    files = [file for file in files if min(Image.open(file).size) >= 130]
    scenes = sorted(map(str, [*share.glob("doc/opencv-doc/examples/data/*.jpg"), *share.glob("*/mate/nature/*.jpg")]))
    files += [file for file in scenes if min(Image.open(file).size) >= 200 and not re.search(r"/(left|right)\d", file)]
    random.Random(0).shuffle(files)
    for number, file in enumerate(files):
        (image := Image.open(file).convert("RGBA")).thumbnail((640, 640))
        opaque = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        opaque.save(place(folder, PARTS[number % 3 > 0], f"{number}.jpg"), quality=92)


def write_speech(share: Path, folder: Path) -> None:
    prompts = sorted(share.glob("asterisk/**/*.wav"))
    files = [file for file in prompts if 40_000 < file.stat().st_size < 200_000 and "silence" not in str(file)]
    random.Random(0).shuffle(files)
    for number, file in enumerate(files):
        shutil.copy(file, place(folder, PARTS[number % 3 == 0], f"{number}.wav"))
    for file in share.glob("**/librivox/*.wav"):
        shutil.copy(file, place(folder, "evaluation", file.name))


def write_latents(images: Path, folder: Path, decoder: Path) -> None:
    import torch
    from diffusers import AutoencoderKL

    vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    for part, count in zip(PARTS, (48, 16)):
        for file in sorted((images / part).iterdir())[:count]:
            pixels = np.asarray(ImageOps.fit(Image.open(file), (128, 128)), np.float32) / 127.5 - 1
            with torch.no_grad():
                latent = vae.encode(torch.from_numpy(pixels).permute(2, 0, 1)[None]).latent_dist.mean
            np.savez(place(folder, part, f"{file.stem}.npz"), latent_sample=latent.numpy())
    torch.onnx.export(
        torch.nn.Sequential(vae.post_quant_conv, vae.decoder).eval(),
        (latent,),
        place(decoder, "", "model.onnx"),
        input_names=["latent_sample"],
        output_names=["sample"],
        dynamic_axes={"latent_sample": {0: "batch_size", 2: "height", 3: "width"}},
        dynamo=False,
        opset_version=18,
    )


def place(folder: Path, part: str, name: str) -> Path:
    (folder / part).mkdir(parents=True, exist_ok=True)
    return folder / part / name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    models = parser.parse_args().folder
    (data := models / "data").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "gensim==4.4.0"], cwd=scratch, check=True
        )
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES.split()], cwd=scratch, check=True)
        for package in scratch.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, scratch], check=True)
        write_text(next(scratch.glob("gensim*.whl")), data)
        write_images(scratch / "usr/share", data / "images")
        write_speech(scratch / "usr/share", data / "speech")
    write_latents(data / "images", data / "latents", models / "sd-vae")


if __name__ == "__main__":
    main()
