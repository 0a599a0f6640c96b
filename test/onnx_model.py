"""Running an exported model."""

import functools

import numpy as np
import onnxruntime

DTYPES = {"float": np.float32, "double": np.float64}


class OnnxModel:
    """What a user writes to deploy: nothing but onnxruntime and NumPy."""

    def __init__(self, file, count):
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self.inputs = {entry.name: entry for entry in self.session.get_inputs()}
        self.state = np.zeros((count, self.inputs["state"].shape[1])) if "state" in self.inputs else None

    def act(self, observations, rewards, infos):
        feed = {}
        for name, entry in self.inputs.items():
            if name.startswith("obs"):
                keys = [int(key) if key.isdigit() else key for key in name.split(".")[1:]]
                value = [functools.reduce(lambda part, key: part[key], keys, obs) for obs in observations]
            else:
                value = (
                    [info[name] for info in infos]
                    if name == "action_mask"
                    else {"reward": rewards, "state": self.state}[name]
                )
            kind = entry.type[len("tensor(") : -1]
            feed[name] = np.array(value, DTYPES.get(kind, kind))
        actions = self.session.run(None, feed)
        self.state = None if self.state is None else actions.pop()
        return actions if len(actions) > 1 else actions[0]
