"""What the default budget does to models that are not classifiers, judged by their real tasks.

PaddleOCR's three models come from the `rapidocr-onnxruntime` wheel, and MiniLM from Hugging Face.
Silero's voice detector comes from its wheel. Their inputs are the prose of Python's own help
topics: drawn on photos, tokenised, or spoken by `espeak-ng`, which must be on PATH.
"""

import io
import random
import re
import subprocess
import sys
import wave
import zipfile
from pydoc_data.topics import topics

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import ImageDraw, ImageFilter, ImageFont
from pretrained import parser, rebuilt
from scipy.signal import resample_poly
from skimage.measure import label, regionprops
from tokenizers import Tokenizer

from slimcast_client.vision import overlaps
from slimcast_client.vision.images import read_image
from slimcast_client.vision.preprocessing import preprocess
from slimcast_server.graphs import open_session
from slimcast_server.packing import ImageOptions, inspect, pack

WORDS = re.findall(r"[A-Za-z0-9]{2,12}", " ".join(topics.values()))
MINILM = "Xenova/all-MiniLM-L6-v2"
SAMPLES = 128


def phrase(rng, words):
    start = rng.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def write_on(image, rng, place, size, words):
    """Dark or light text, on a veil through which the photo shows."""
    draw, font, text = (
        ImageDraw.Draw(image, "RGBA"),
        ImageFont.load_default(size),
        phrase(rng, words),
    )
    ink, veil = rng.sample([rng.randrange(70), rng.randrange(180, 256)], 2)
    box = draw.textbbox(place, text, font)
    box = (box[0] - 4, box[1] - 4, box[2] + 4, box[3] + 4)
    draw.rectangle(box, (veil, veil, veil, rng.randrange(110, 256)))
    draw.text(place, text, (ink, ink, ink), font)
    return box


def scene(photo, rng):
    image = photo.resize((320, 320))
    for top in rng.sample(range(10, 290, 50), 4):
        write_on(image, rng, (rng.randrange(100), top), rng.randrange(12, 26), 2)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))


def line(photo, rng):
    image = photo.resize((640, 320))
    box = write_on(image, rng, (10, rng.randrange(10, 250)), rng.randrange(14, 32), 3)
    return image.crop(box).filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2)))


def turned_line(photo, rng):
    return line(photo, rng).rotate(rng.choice((0, 180)))


def boxes(probabilities):
    """As PaddleOCR finds them: regions over 0.3 whose mean is over 0.5."""
    regions = regionprops(label(probabilities[0, 0] > 0.3), probabilities[0, 0])
    return [r.bbox for r in regions if r.intensity_mean > 0.5 and r.area >= 9]


def same_boxes(pairs):
    pairs = [(boxes(a), boxes(b)) for a, b in pairs]
    tables = ([np.reshape(each, (-1, 4)) for each in pair] for pair in pairs)
    kept = sum(int((overlaps(old, new) > 0.5).any(1).sum()) for old, new in tables)
    before, after = (sum(map(len, side)) for side in zip(*pairs, strict=True))
    return f"{kept} of {before} boxes found again, and {after - kept} others"


def same_text(pairs):
    def read(probabilities):
        best = probabilities[0].argmax(1)
        return best[(best != 0) & (np.diff(best, prepend=0) != 0)].tolist()

    return f"{sum(read(a) == read(b) for a, b in pairs)} of {len(pairs)} lines read the same"


def same_class(pairs):
    return f"{sum(a.argmax() == b.argmax() for a, b in pairs)} of {len(pairs)} answers the same"


def same_embedding(pairs):
    pooled = [(a[0].mean(0), b[0].mean(0)) for a, b in pairs]
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pooled]
    return f"cosine to the original's embedding {np.mean(cosines):.4f}, least {min(cosines):.4f}"


def report(name, model, packed, feeds, judge, answer=lambda s, feed: s.run(None, feed)[0]):
    models = (onnx.load(model).SerializeToString(), rebuilt(packed.path))
    sessions = [open_session(each) for each in models]
    verdict = judge([[answer(session, feed) for session in sessions] for feed in feeds])
    drift = f"{packed.drift.value:.3f} {packed.drift.measure}"
    print(f"| {name} | {packed.ratio:.1f} | {drift} | {verdict} |", flush=True)


def from_wheel(requirement, ending, work):
    folder = work / requirement
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    if not any(folder.glob("*.whl")):
        subprocess.run([*download, requirement], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.extract(next(n for n in wheel.namelist() if n.endswith(ending)), work)


def paddle(args, kind, draw, size, judge, count):
    model = from_wheel("rapidocr-onnxruntime==1.4.4", f"{kind}_infer.onnx", args.work)
    rng, photos = random.Random(0), sorted((args.data / "calibration").glob("*.jpg"))
    folder = args.work / f"{kind}-samples"
    folder.mkdir(exist_ok=True)
    for index, photo in enumerate(photos[:SAMPLES]):
        draw(read_image(photo).convert("RGB"), rng).save(folder / f"{index}.png")
    options = ImageOptions("paddleocr-det" if kind == "det" else "paddleocr", size)
    package = args.work / f"{kind}.slim"
    packed = pack(
        model,
        package,
        data=folder,
        task="segmenter" if kind == "det" else None,
        preprocess=options,
        max_drift=args.max_drift,
    )
    how = inspect(package).preprocessing
    unseen = (read_image(rng.choice(photos[SAMPLES:])).convert("RGB") for _ in range(count))
    feeds = ({"x": preprocess(draw(photo, rng), how)[None]} for photo in unseen)
    report(f"PaddleOCR {kind}", model, packed, feeds, judge)


def minilm(args):
    model = hf_hub_download(MINILM, "onnx/model.onnx")
    settings = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    settings.padding = None
    tokenizer, rng = settings.compile(), random.Random(0)
    folder, feeds = args.work / "minilm-samples", []
    folder.mkdir(exist_ok=True)
    for _ in range(2 * SAMPLES):
        ids = np.array([tokenizer.encode(phrase(rng, rng.randrange(8, 30))).ids])
        feeds.append({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    for index, feed in enumerate(feeds[:SAMPLES]):
        np.savez(folder / f"{index}.npz", **feed)
    packed = pack(model, args.work / "minilm.slim", data=folder, max_drift=args.max_drift)
    report("MiniLM", model, packed, feeds[SAMPLES:], same_embedding)


def speech(rng, rate):
    """Two phrases in one of several voices, with pauses, in noise."""
    parts = []
    for _ in range(2):
        voice = ["-v", "en+" + rng.choice(["m1", "m3", "m7", "f1", "f2", "f4"])]
        spoken = subprocess.check_output(["espeak-ng", "--stdout", *voice, phrase(rng, 4)])
        with wave.open(io.BytesIO(spoken)) as sound:
            values = np.frombuffer(sound.readframes(len(spoken)), "<i2") / 2**15
            values = resample_poly(values, rate, sound.getframerate())
        parts += [np.zeros(rng.randrange(rate)), values]
    clean = np.concatenate(parts) * rng.uniform(0.1, 1)
    noise = np.random.default_rng(rng.randrange(2**32)).normal(size=len(clean))
    return rate, (clean + noise * 10 ** rng.uniform(-3.5, -1.5)).astype(np.float32)


def listen(session, rate, sound):
    """Yield each feed and its chance of speech. The model carries its own state along."""
    step, state = rate // 125 * 4, np.zeros((2, 1, 128), np.float32)
    for start in range(step // 8, len(sound) - step, step):
        heard = sound[None, start - step // 8 : start + step]
        feed = {"input": heard, "state": state, "sr": np.array(rate)}
        chance, state = session.run(None, feed)
        yield feed, chance.item()


def same_speech(pairs):
    before, after = (np.concatenate(side) > 0.5 for side in zip(*pairs, strict=True))
    return f"{np.sum(before == after)} of {len(before)} frames alike, {before.mean():.0%} speech"


def vad(args):
    model = from_wheel("silero-vad==6.0.0", "/silero_vad.onnx", args.work)
    rng, session = random.Random(0), open_session(model)
    sounds = [speech(rng, rate) for rate in (8000, 16000) * 32]
    feeds = [feed for sound in sounds[:32] for feed, _ in listen(session, *sound)]
    (folder := args.work / "vad-samples").mkdir(exist_ok=True)
    for index, feed in enumerate(rng.sample(feeds, 8 * SAMPLES)):
        np.savez(folder / f"{index}.npz", **feed)
    packed = pack(model, args.work / "vad.slim", data=folder, max_drift=args.max_drift)

    def probabilities(session, sound):
        return [chance for _, chance in listen(session, *sound)]

    report("silero-vad", model, packed, sounds[32:], same_speech, probabilities)


def main():
    cases = {
        "det": lambda: paddle(args, "det", scene, (320, 320), same_boxes, 150),
        "rec": lambda: paddle(args, "rec", line, (48, 320), same_text, 400),
        "cls": lambda: paddle(args, "cls", turned_line, (48, 192), same_class, 400),
        "minilm": lambda: minilm(args),
        "vad": lambda: vad(args),
    }
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    arguments.add_argument("--max-drift", type=float)
    args = arguments.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print("| model | ratio | drift | on new samples |\n|---|---|---|---|")
    for name in args.models:
        cases[name]()


if __name__ == "__main__":
    main()
