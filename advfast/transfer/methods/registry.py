"""The methods by name."""

from advfast.transfer.method import GeneratorMethod
from advfast.transfer.methods.cbla import Cbla
from advfast.transfer.methods.cda import Cda
from advfast.transfer.methods.gap import Gap
from advfast.transfer.methods.m3d import M3d
from advfast.transfer.methods.ttp import Ttp

METHODS: dict[str, type[GeneratorMethod]] = {
    "cbla": Cbla, "gap": Gap, "cda": Cda, "ttp": Ttp, "m3d": M3d, "pattern": Cbla,
}  # fmt: skip
