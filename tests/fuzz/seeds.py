"""Where each fuzzer starts: a few small inputs, and words for it to splice in."""

import gzip
import json
import struct
from typing import NamedTuple


class Start(NamedTuple):
    seeds: list[bytes]
    words: list[bytes]


JSON_WORDS = rb"null true [] {} \u0000 \u00e9 \ud800 \n".split()


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def spec() -> Start:
    seeds = [
        "convbn n=2 c=6 h=9 w=9 k=4 r=3 s=2 stride=2,1 pad=0,1,2,3 dilation=1,2 groups=2 act=relu residual=1",
        "basic n=2 c=4 h=8 w=8 k=8 stride=2 mode=train,frozen,eval dtype=bf16",
        "Bottleneck N=2, C=4, H=8, W=8 \\\n width=3 bias=1 eps=0.001 momentum=0.5 tf32=0",
        "convbias n=1 c=2 h=4 w=4 k=2 r=1 alpha1=0.5 alpha2=-2; bias act=none; batchnorm",
        "\ufeffmaxpool n=0 c=4 h=8 w=8 r=3 pad=1; avgpool; linear k=3 bias=false; layernorm mode=eval",
        "network n=2 c=4 h=6 w=6; input name=M c=1 size=1 gradient=0; conv name=a in=x k=4 r=1; "
        "batchnorm affine=0 running=0; multiply in=@3,M; add in=@4,x alpha=2; output; output name=o in=a",
        "network n=1 c=4 h=5 w=5; meanpool r=2 ceil=1; upsample like=x method=bilinear; concat in=x,@2; "
        "slice first=2 k=4; shuffle groups=2; convtranspose name=t k=2 r=2 stride=2; pad pad=1; end; bias",
    ]
    kinds = "convbn basic bottleneck batchnorm maxpool avgpool linear convbias bias layernorm"
    keys = "n c h w k r s width stride pad dilation groups bias act residual mode eps momentum alpha1 alpha2"
    kinds += " network end input output conv scale activation add meanpool upsample concat slice"
    keys += " name in like size scale first slope ceil divisor output_pad"
    words = [f"; {kind}" for kind in kinds.split()] + [f" {key}=1" for key in keys.split()]
    words += [" dtype=f16", " tf32=0", "frozen", "relu", "leaky_relu", "@1", "nan", "inf", "\u00a0"]
    return Start([seed.encode() for seed in seeds], [word.encode() for word in words])


def safetensors() -> Start:
    def entry(dtype: str, shape: list[int], begin: int, end: int) -> object:
        return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}

    one = compact({"x": entry("F32", [1, 2], 0, 8)})
    several = {"b": entry("F16", [2], 8, 12), "a": entry("I64", [], 0, 8), "c": entry("U8", [0, 3], 12, 12)}
    seeds = [
        struct.pack("<Q", len(one)) + one + bytes(range(8)),
        one + b"\n" + bytes(range(8)),
        compact(several) + b"  \n" + bytes(range(12)),
        compact({"__metadata__": {"format": "pt", "k": "\u00e9"}, "y": entry("BF16", [0], 0, 0)}),
    ]
    # An overlap, a fit and a gap, each of which takes three changes at once to reach from another.
    for begin in range(3):
        pair = {"a": entry("U8", [1], 0, 1), "b": entry("U8", [1], begin, begin + 1)}
        seeds.append(compact(pair) + b"\n" + bytes(begin + 1))
    words = b'F16 BF16 F32 F64 U8 I32 I64 BOOL "__metadata__":null, "dtype": "shape": "data_offsets":'.split()
    return Start(seeds, [*words, b'"z":' + compact(entry("U8", [0], 0, 0)) + b",", *JSON_WORDS])


def plan_cache() -> Start:
    def stored(**fields: object) -> bytes:
        record = {"backend": "", "plan": "", "microseconds": 0, "schedule": [], "rejected": [], **fields}
        return b'{"format":FORMAT,"environment":"device","key":"key","record":%s}' % compact(record)

    rejected = [["op", "graph", "slow", 1, "", 9.5], ["op", "native", "", 2, "no kernel", 0]]
    seeds = [
        stored(backend="legacy", plan="fast", microseconds=1.5, rejected=rejected),
        stored(schedule=[0, 3]),
    ]
    return Start(seeds, JSON_WORDS)


def idx() -> Start:
    images = struct.pack(">4I", 0x803, 2, 3, 2) + bytes(range(12))
    labels = struct.pack(">2I", 0x801, 3) + bytes([0, 9, 255])
    packed = [gzip.compress(part, mtime=0) for part in (images, labels[:5], labels[5:])]
    words = [struct.pack(">I", number) for number in (0, 1, 0x801, 0x803, 4096, 4097, 2**25, 2**32 - 1)]
    return Start([images, labels, packed[0], packed[1] + packed[2]], [*words, b"\x1f\x8b\x08"])


def cifar() -> Start:
    names = "\ufeffplane\r\n caf\u00e9 \n\n" + "\n".join("abcdefgh")
    seeds = [
        b"\x00" + bytes(range(7)) * 439,
        b"\x04\x09\x00\x05",
        b"\x07\x13\x63\x07",
        b"\x00" + names.encode(),
    ]
    words = [b"\r\n", b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\xf4\x8f\xbf\xbf", b"\xe0\x80\x80", b"\x1f\x8b"]
    return Start([*seeds, b"\x01" + b"n\n" * 100], words)


def exif() -> Start:
    def block(mark: bytes, order: str) -> bytes:
        entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, 6, 0) for tag in (0x100, 0x112))
        return mark + struct.pack(f"{order}HIH", 42, 8, 2) + b"".join(entries)

    return Start([block(b"II", "<"), block(b"MM", ">")], [b"\x01\x12", b"\x12\x01"])


STARTS = {start.__name__: start() for start in (spec, safetensors, plan_cache, idx, cifar, exif)}
