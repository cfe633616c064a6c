"""An integer simulator of the Q8.8 export. It reads only the exported files, and depends only on NumPy."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FORMAT_VERSION = 1


class Simulator:
    """Computes every layer of a Q8.8 export, bit for bit as the target would.

    Args:
        folder: The output directory of `avsal export --format q8.8`.

    Attributes:
        net: The content of net.json.

    Example:
        >>> _ = avsal_torch.export(avsal_torch.load_model("hardware"), "net", "q8.8")
        >>> simulator = Simulator("net")
        >>> inputs = [np.zeros(simulator.net["inputs"][name], np.int16) for name in ("frame", "earlier", "sound")]
        >>> simulator.run(*inputs)["saliency"].shape
        (4, 12, 20)
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.net = json.loads((Path(folder) / "net.json").read_bytes())
        if self.net["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} has format {self.net['format_version']}; upgrade avsal_torch to read it")
        self._weights = np.fromfile(Path(folder) / "weights.bin", "<i2").astype(np.int64)

    def run(self, frame: np.ndarray, earlier: np.ndarray, sound: np.ndarray) -> dict[str, np.ndarray]:
        """Run the network on one frame. The inputs are signed integers in Q8.8, of the shapes in `net["inputs"]`.

        Args:
            frame: RGB (3, H, W), including the margin.
            earlier: The earlier frame (3, H, W).
            sound: The audio map (phases^2, h, w).

        Returns:
            The inputs, and each layer's int16 activations (channels, height, width), by name.
        """
        values = {
            "frame": frame,
            "earlier": earlier,
            "sound": sound,
            "position": self._read_block(self.net["position"]),
        }
        for name, shape in self.net["inputs"].items():
            if list(values[name].shape) != shape or values[name].dtype.kind != "i":
                actual = f"{values[name].dtype} of shape {list(values[name].shape)}"
                raise ValueError(f"{name} must be integers of shape {shape}, got {actual}")
        for layer in self.net["layers"]:
            result = self._compute_layer(layer, *(values[name].astype(np.int64) for name in layer["inputs"]))
            values[layer["name"]] = result.clip(-32768, 32767).astype(np.int16)
        return values

    def _read_block(self, block: dict[str, Any]) -> np.ndarray:
        return self._weights[block["offset"] :][: np.prod(block["shape"])].reshape(block["shape"])

    def _compute_layer(self, layer: dict[str, Any], first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        match layer["op"]:
            case "conv":
                patches = _extract_patches(np.concatenate([first, *others]), layer["kernel"], layer["stride"])
                total = np.tensordot(self._read_block(layer["weight"]), patches, ([1, 2, 3], [0, 3, 4]))
                return _divide_and_round(total, 256) + self._read_block(layer["bias"])[:, None, None]
            case "pool":
                return _divide_and_round(
                    _extract_patches(first, layer["kernel"], layer["kernel"]).sum((3, 4)), layer["kernel"] ** 2
                )
            case "map":
                table = {key: np.array(row) for key, row in self.net["functions"][layer["function"]].items()}
                segment = np.searchsorted(table["thresholds"], first, "right")
                return _divide_and_round(table["slopes"][segment] * first, 256) + table["intercepts"][segment]
            case "add":
                return first + others[0]
            case "subtract":
                return first - others[0]
            case "multiply":
                return _divide_and_round(first * others[0], 256)
            case "divide":
                is_zero_divisor = others[0] == 0
                return np.where(
                    is_zero_divisor, np.sign(first) << 16, _divide_and_round(256 * first, others[0] + is_zero_divisor)
                )
        raise ValueError(f"the layer '{layer['name']}' has the unknown operator '{layer['op']}'")


def _extract_patches(activations: np.ndarray, kernel_size: int, stride: int) -> np.ndarray:
    return sliding_window_view(activations, (kernel_size, kernel_size), (1, 2))[:, ::stride, ::stride]


def _divide_and_round(numerator: np.ndarray, denominator: np.ndarray | int) -> np.ndarray:
    """Return floor(numerator / denominator + 1/2)."""
    return (2 * numerator + denominator) // (2 * denominator)
