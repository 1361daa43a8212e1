"""Predicting a whole batch in pieces, with the rows kept in order."""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mgpu_lessons import private_names
from mgpu_lessons.training import batches, limits
from mgpu_lessons.training.division import Division
from mgpu_lessons.training.forward import Forward


class Predict:
    """Called with a list of whole batches, as Keras calls `predict_function`."""

    def __init__(self, model: Any, division: Division) -> None:
        self._model, self._division = model, division
        self._function: Callable[[Any], Any] | None = None

    def __call__(self, whole_batches: list[Any]) -> Any:
        outputs = []
        for batch in map(self._division.whole, whole_batches):
            if self._function is None:
                self._function = self._prepare(batch)
            rows = batches.known_row_count(batch)
            pieces = min(rows, self._division.micro_batches)
            for start, stop in itertools.pairwise(rows * index // pieces for index in range(pieces + 1)):
                with batches.on_host():
                    examples = batches.rows_between(batch, start, stop)
                found = self._function(examples)
                with batches.on_host():  # or the outputs of all the micro-batches would gather on the device
                    outputs.append(tf.nest.map_structure(tf.identity, found, expand_composites=True))
        with batches.on_host():
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *outputs)

    def _prepare(self, batch: Any) -> Callable[[Any], Any]:
        model, division = self._model, self._division
        limits.refuse_what_cannot_run(model, division, training=False)
        if not model.built:
            with division.strategy.scope():
                private_names.call_model(model, batches.unpack(batches.rows_between(batch, 0, 1))[0], False)
        self._forward = Forward(model)
        return division.traced(self._run, batch, eagerly=model.run_eagerly)

    def _run(self, batch: Any) -> Any:
        def on_replica() -> Any:
            mine, rows = self._division.replica_rows(batch)
            with self._forward.sandbox(tf.distribute.get_replica_context().replica_id_in_sync_group, []):
                return batches.rows_between(self._model.predict_step(mine), 0, rows)

        strategy = self._division.strategy
        with strategy.scope():
            outputs = strategy.run(tf.autograph.experimental.do_not_convert(on_replica))
            self._forward.advance_seeds()
            return self._division.joined(outputs)
