#!/usr/bin/env python3
"""Save the tests' pictures as TIFF, BMP and HEIC.

    oracle_picture_files.py FIXTURES    it needs pillow-heif

FIXTURES/pictures/files    NAME.png is what Pillow or libheif decodes from the file NAME
"""

import argparse
from pathlib import Path

import pillow_heif
from PIL import Image, ImageOps

ORIENTATION = 0x112


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    pictures = parser.parse_args().fixtures / "pictures"
    source, folder = pictures / "formats", pictures / "files"
    folder.mkdir(exist_ok=True)
    plain, exif = Image.open(source / "plain.png"), Image.Exif()
    exif[ORIENTATION] = 6
    plain.save(folder / "plain.bmp")
    plain.quantize(16).save(folder / "palette.bmp")
    plain.save(folder / "turned.tiff", compression="tiff_lzw", exif=exif)
    plain.convert("1").save(folder / "fax.tiff", compression="group4")
    Image.open(source / "clear.png").save(folder / "clear.tiff", compression="tiff_adobe_deflate")
    for file in [*folder.glob("*.bmp"), *folder.glob("*.tiff")]:
        ImageOps.exif_transpose(Image.open(file)).save(f"{file}.png")
    plain.save(pictures / "pages.tiff", save_all=True, append_images=[plain], compression="tiff_lzw")
    pillow_heif.register_heif_opener()
    for name in ("plain", "clear", "grey", "turned-2", "turned-5", "turned-6", "turned-7"):
        picture, file = Image.open(source / f"{name}.png"), folder / f"{name}.heic"
        picture.save(file, chroma=444, exif=picture.getexif().tobytes())
        Image.open(file).save(f"{file}.png", exif=b"")


if __name__ == "__main__":
    main()
