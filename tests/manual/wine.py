"""Runs the suite on Windows Python under Wine.

    apt-get install --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32
    micromamba create -y -p PYTHON --platform win-64 -c conda-forge python=3.12
    python -m tests.manual.wine PYTHON PREFIX [pytest's arguments]

PYTHON is the folder of that Python, and PREFIX is a folder for Wine. When PREFIX does not exist,
the script makes it and installs the test dependencies into PYTHON.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Extensions written in Rust, such as cbor2, need this function, which Wine 8 lacks.
PROCESS_PRNG = b"""
unsigned char __stdcall SystemFunction036(void *, unsigned long);
__declspec(dllexport) int __stdcall ProcessPrng(void *bytes, unsigned long long size) {
    return SystemFunction036(bytes, size);
}
"""

# What Wine 8 cannot do, by a pattern for the ids of the tests that need it.
WINE_LACKS = {
    r"trio": "trio does not start on Wine, which lacks SIO_BSP_HANDLE_SELECT",
}


def pytest_collection_modifyitems(items):
    """The script loads this module into pytest as a plugin."""
    for item in items:
        for pattern, reason in WINE_LACKS.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason))


def windows_path(*paths):
    return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)


def environment(python, prefix):
    return {
        "PATH": os.environ["PATH"],
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        # No offer to download Mono or Gecko, and Microsoft's C runtime, which comes with Python.
        # Without the mount manager, `os.stat` and imports take half the time.
        "WINEDLLOVERRIDES": "mscoree,mshtml,mountmgr.sys=;ucrtbase=n,b",
        "WINEPATH": windows_path(python, python / "Library" / "bin"),
        "PYTHONPATH": windows_path(ROOT, ROOT / "bindings"),
    }


def prepare(python, prefix):
    subprocess.run(["wine", "wineboot", "--init"], env=environment(python, prefix), check=True)
    library = prefix / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if not library.exists():
        compiler = ["x86_64-w64-mingw32-gcc", "-shared", "-xc", "-", "-ladvapi32", "-o", library]
        subprocess.run(compiler, input=PROCESS_PRNG, check=True)
    (python / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)  # It crashes Wine 8.
    target = ["--target", python / "Lib" / "site-packages", "--upgrade", "--no-compile"]
    wheels = ["--platform", "win_amd64", "--python-version", "3.12", "--only-binary=:all:"]
    # pip reads markers as Linux, so the packages that only Windows needs are named here.
    packages = [f"{ROOT}[test]", "colorama", "cffi", "pywin32"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *target, *wheels, *packages], check=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("pytest", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    python, prefix = args.python.resolve(), args.prefix.resolve()
    if not prefix.exists():
        prepare(python, prefix)
    return subprocess.run(
        ["wine", python / "python.exe", "-m", "pytest", "-p", "tests.manual.wine", *args.pytest],
        cwd=ROOT,
        env=environment(python, prefix),
        input=b"",
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
