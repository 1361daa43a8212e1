# %% [markdown]
# # 04 · MirroredStrategy
#
# > *How do I train a CNN from `tensorflow_datasets` on four GPUs, and checkpoint it?*
#
# The short answer is to build and compile the model inside `strategy.scope()`, multiply the batch size by
# four, and call `fit` and `save` as usual. It takes so few lines that it is easy to get a wrong result
# without noticing. So we first write the training step ourselves, and check every stage against one device.
#
# **Time:** 45 minutes. **You need:** lesson [03](03_in_graph_replication.ipynb). The code is the same for two
# devices as for four; it uses as many as you picked in lesson 00.
#
# By the end you can:
#
# - train a convolutional network (CNN) on several devices, with your own loop or with `fit`;
# - scale the loss and the learning rate to suit the larger batch;
# - save a checkpoint, open it on one device or on several, and carry on as if you had never stopped.

# %%
import mgpu_lessons as mgpu

rt = mgpu.setup(precise=True)

import keras
import numpy as np
import tensorflow as tf

# %% [markdown]
# ## What the strategy does
#
# The towers of lesson 03 fetched their weights from one device at every step. A *distribution strategy* is
# TensorFlow's ready-made way of laying out towers, which it calls **replicas**, and `MirroredStrategy` gives
# each replica its own copy of the weights. In a script for a GPU node you would write:
#
# ```python
# strategy = tf.distribute.MirroredStrategy()                     # every GPU that TensorFlow can see
# strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"])   # or just these
# ```
#
# `rt.strategy()` makes that call with `rt.devices`, and returns an ordinary `MirroredStrategy`. We use it
# because on a machine without GPUs the plain call quietly puts everything on one CPU device, and because the
# default way of exchanging gradients is unreliable between logical devices.
#
# The strategy rests on two ideas. First, a variable made inside its **scope** is **mirrored**: it looks like
# one variable, but has a copy on each device.

# %%
strategy = rt.strategy()
replicas = strategy.num_replicas_in_sync
with strategy.scope():
    mirrored = tf.Variable(5.0)

for copy in strategy.experimental_local_results(mirrored):
    print(copy.numpy(), "on", copy.device)

# %% [markdown]
# The second idea keeps the copies equal. In an **all-reduce**, every replica puts in a tensor, the tensors
# are *reduced* to one (here, added up), and *all* the replicas get the result. `strategy.run` calls a
# function once for each replica, on that replica's device.
#
# **Predict:** the first replica puts in 1, the second 2, and so on. What does each get back?


# %%
def add_up():
    context = tf.distribute.get_replica_context()
    mine = tf.cast(context.replica_id_in_sync_group + 1, tf.float32)
    return context.all_reduce("SUM", mine)


totals = [float(total) for total in strategy.experimental_local_results(strategy.run(tf.function(add_up)))]
print(totals)
assert totals == [sum(range(1, replicas + 1))] * replicas

# %% [markdown]
# Put gradients in place of those numbers and you have the whole method. Every replica gets the same total
# gradient, and makes the same update to its own copy. The weights never need to travel.
#
# ## The data and the model
#
# `mgpu.load_data()` gets its data through TensorFlow Datasets, and returns the same kind of (image, label)
# data sets as `tfds.load(name, split=["train", "test"], as_supervised=True)`. Ours is small, so we decode it
# once and keep it in arrays.


# %%
def as_arrays(dataset, rows):
    images, labels = next(iter(dataset.take(rows).batch(rows)))
    return images.numpy().astype("float32") / 255, labels.numpy()


train, test = mgpu.load_data()
x_train, y_train = as_arrays(train, 4096)
x_test, y_test = as_arrays(test, 256)

# %% [markdown]
# There are now two batch sizes. Each replica works on 64 rows, and the **global batch** is all the rows of
# one step together. The data set is always batched by the *global* size; the strategy does the dealing. We
# drop a last, short batch, so that every replica always has a full share.

# %%
GLOBAL_BATCH = 64 * replicas
rows = tf.data.Dataset.from_tensor_slices((x_train, y_train))
data = rows.batch(GLOBAL_BATCH, drop_remainder=True)
print(f"{replicas} replicas × 64 rows = a global batch of {GLOBAL_BATCH}, and {len(data)} steps in an epoch")

# %% [markdown]
# The model is a small CNN. Its last layer gives *logits*, scores that have yet to be turned into
# probabilities. Nothing in it mentions a device. We build it twice: once as usual, and once in the scope.


# %%
def build(widths=(64, 256, 256)):
    layers = [
        keras.Input([28, 28, 1]),
        keras.layers.Conv2D(32, 3, activation="relu", name="conv"),
        keras.layers.MaxPooling2D(2, name="pool"),
        keras.layers.Flatten(name="flatten"),
    ]
    layers += [keras.layers.Dense(n, activation="relu", name=f"dense{i}") for i, n in enumerate(widths, 1)]
    return keras.Sequential([*layers, keras.layers.Dense(10, name="logits")])


keras.utils.set_random_seed(0)
single = build()
start = single.get_weights()
with strategy.scope():
    model = build()

# %% [markdown]
# Our reference is three steps on one device, each on a whole global batch. We compare with plain SGD. Adam
# divides each gradient by its recent size, which can magnify the rounding error in a tiny one until even two
# correct runs drift apart.

# %%
RATE = 0.02


def row_losses(model, x, y):
    return keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), from_logits=True)


@tf.function(reduce_retracing=True)
def single_step(x, y, rate):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(row_losses(single, x, y))
    for weight, part in zip(single.weights, tape.gradient(loss, single.weights), strict=True):
        weight.assign_sub(rate * part)


for x, y in data.take(3):
    single_step(x, y, tf.constant(RATE))
reference = single.get_weights()

# %% [markdown]
# ## The training step, by hand
#
# We write the step for *one* replica, and `strategy.run` lays it out on all of them. The all-reduce is hidden
# in `optimizer.apply`: called by a replica, it **sums** the gradients of all the replicas before it updates.
#
# Because it sums, each replica must supply only its own part of the global mean. So it adds up the losses of
# its rows and divides by the *global* batch. This is lesson 03's weighting. A replica with $n_i$ of the $N$
# rows has a mean of $\text{sum} / n_i$, and $n_i / N$ times that is $\text{sum} / N$.

# %%
with strategy.scope():
    optimizer = keras.optimizers.SGD(RATE)
    optimizer.build(model.trainable_weights)


def replica_step(x, y, divisor):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(row_losses(model, x, y)) / divisor
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


@tf.function
def step(x, y, divisor):
    strategy.run(replica_step, args=(x, y, divisor))


# %% [markdown]
# A **distributed data set** does the job of lesson 03's `deal`. It cuts each global batch into shares and
# delivers each share to its device. A CNN gathers more rounding error than lesson 03's model did, so here we
# call weights equal when they are within 0.0001.


# %%
def gap_between(these, those):
    return max(np.abs(np.subtract(a, b)).max() for a, b in zip(these, those, strict=True))


shared_out = list(strategy.experimental_distribute_dataset(data.take(3)))
model.set_weights(start)
for x, y in shared_out:
    step(x, y, GLOBAL_BATCH)

gap = gap_between(model.get_weights(), reference)
print(f"The weights from our loop and from one device differ by {gap:.1e}")
assert gap < 1e-4

# %% [markdown]
# **Predict:** in lesson 03 only the first lane held variables and updated them. How will this picture differ?
# And do any arrows still belong to the forward pass?

# %%
picture = mgpu.xray(step, *shared_out[0], GLOBAL_BATCH)
picture

# %% [markdown]
# Now every lane holds the whole model, and every lane updates it. The forward pass needs nothing from another
# device. Apart from a few bytes of the optimizer's bookkeeping, all that crosses is gradients.
#
# How they cross depends on the hardware. On logical devices they go to the first device to be added up and
# the total comes back (the picture calls it "update values"), so lesson 03's formula still gives the bytes.
# On whole GPUs the all-reduce is a **collective**, an op that all the devices run together, and `xray`
# reports what each puts in: one gradient, the size of the model. We check whichever we have.

# %%
model_bytes = 4 * model.count_params()
for device in rt.devices:
    assert sum(v.nbytes for v in picture.variables if v.device == device) >= model_bytes

if picture.collectives:
    predicted, measured = replicas * model_bytes, sum(part.nbytes for part in picture.collectives)
else:
    predicted, measured = 2 * (replicas - 1) * model_bytes, picture.bytes_between(rt.devices)
print(f"Each device holds {model_bytes:,} bytes of weights")
print(f"Gradients: predicted {predicted:,} bytes; measured {measured:,}")
assert abs(measured - predicted) < 0.001 * predicted  # room for a stray scalar

# %% [markdown]
# ### The usual mistake
#
# A step copied from a one-device script says `tf.reduce_mean(losses)`. On a replica that is the mean over its
# own 64 rows, which we can imitate by dividing by 64.
#
# **Predict:** how long will one such step be, compared with the right one?


# %%
def step_length(divisor):
    model.set_weights(start)
    step(*shared_out[0], divisor)
    return np.sqrt(sum(np.sum((a - b) ** 2) for a, b in zip(model.get_weights(), start, strict=True)))


ratio = step_length(64) / step_length(GLOBAL_BATCH)
print(f"With {replicas} replicas, each taking its own mean, the step is {ratio:.2f} times as long")
assert abs(ratio - replicas) < 0.01

# %% [markdown]
# The means were summed, so the gradient is too large by the number of replicas. Nothing complains, and on one
# GPU the code is right. With SGD, it is as though the learning rate changed whenever the hardware did. Adam
# hides most of the error, since it divides by the gradient's size, but whatever depends on that size, such as
# a clipping threshold, is still wrong.
#
# ## The same with `fit`
#
# `fit` does all of this for us. It distributes the data set, runs the step on each replica and scales the
# loss. We need only create the model and compile it inside the scope. `jit_compile=False` keeps the XLA
# compiler out of our comparisons, and `shuffle=False` leaves the order of the rows to the data set.


# %%
def prepare(optimizer_class, rate):
    with strategy.scope():
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer_class(rate), loss, jit_compile=False)
    model.set_weights(start)


prepare(keras.optimizers.SGD, RATE)
model.fit(data.take(3), shuffle=False, verbose=0)

gap = gap_between(model.get_weights(), reference)
print(f"The weights from fit and from one device differ by {gap:.1e}")
assert gap < 1e-4

# %% [markdown]
# `fit` is not proof against the usual mistake, though. If you write your own loss function, return **one loss
# for each row** and leave the averaging to Keras. A single number is taken as it is, and summed over the
# replicas. Conversely, a Keras loss *object* like the one above already allows for the replicas, so do not
# divide its result again in a loop of your own.
#
# ## A bigger batch needs a bigger step
#
# We have shown that the replicas equal one device *on the global batch*. But the script you started with used
# 64 rows. Four GPUs make that 256, so an epoch has a quarter as many updates, and at the old learning rate
# the weights travel only about a quarter as far.
#
# Goyal and colleagues ([2017](https://arxiv.org/abs/1706.02677)) give a recipe for SGD, in two parts:
#
# - **Linear scaling.** With $k$ times the batch, use $k$ times the learning rate. One long step then stands
#   in for $k$ short ones, provided that the gradient would have changed little along the way.
# - **Warm-up.** Early in training the gradient can change quickly, and that proviso fails. So begin at the
#   old rate and raise it steadily to the new one.
#
# Since replicas equal one device, we can try out the batch of four GPUs on one, whatever machine we have.


# %%
def learning_curve(batch, rate, warm_up=0):
    """The test loss against the rows seen, over two epochs. `warm_up` is a number of steps."""
    single.set_weights(start)
    curve = {}
    for count, first in enumerate(range(0, 2 * len(x_train), batch)):
        now = RATE + (rate - RATE) * count / warm_up if count < warm_up else rate
        share = slice(first % len(x_train), first % len(x_train) + batch)
        single_step(tf.constant(x_train[share]), tf.constant(y_train[share]), tf.constant(now))
        if (first + batch) % 1024 == 0:
            curve[first + batch] = float(test_loss())
    return curve


test_loss = tf.function(lambda: tf.reduce_mean(row_losses(single, x_test, y_test)))

# %% [markdown]
# **Predict:** all four runs below see the same rows in the same order. Which of the three with the large
# batch will stay closest to the first?

# %%
import matplotlib.pyplot as plt

curves = {
    "batch 64": learning_curve(64, RATE),
    "batch 256, same rate": learning_curve(256, RATE),
    "batch 256, 4 × rate": learning_curve(256, 4 * RATE),
    "batch 256, 4 × rate after warm-up": learning_curve(256, 4 * RATE, warm_up=8),
}
plt.style.use("mgpu_lessons.course")
for name, curve in curves.items():
    plt.plot(curve.keys(), curve.values(), label=name)
plt.gca().set(xlabel="training rows seen (count)", ylabel="test loss (cross-entropy per row)")
plt.title("Scaling the rate wins back much of the lost progress (measured here)")
plt.legend()
plt.show()

small, unscaled, scaled, warmed = (np.mean(list(curve.values())[-4:]) for curve in curves.values())
assert max(small, scaled, warmed) < unscaled - 0.1

# %% [markdown]
# At the old rate, the large batch has barely begun to learn. With four times the rate it follows the small
# batch closely at first, just as the rule says. Later it falls behind, as the gradient begins to change
# too much within one long step. So the rule has limits, and more GPUs bring you to them sooner.
#
# Warm-up gains nothing here, and only delays the descent, because this small network starts on a gentle
# slope. It matters when the first steps are the dangerous ones. With both parts of the recipe, Goyal and
# colleagues trained ResNet-50 on 256 GPUs with a global batch of 8,192, and lost no accuracy.
#
# In Keras, warm-up is a schedule that you pass in place of the rate. With `alpha=1.0` this one climbs and
# then stays level:
#
# ```python
# rate = keras.optimizers.schedules.CosineDecay(
#     RATE, decay_steps=1, alpha=1.0, warmup_target=replicas * RATE, warmup_steps=5 * len(data)
# )
# ```
#
# The recipe is a rule of thumb for SGD. With Adam, start from your old rate and tune upwards.
#
# ## Train it, and checkpoint it
#
# Now for the real run: Adam, rows shuffled afresh for each epoch, and a **checkpoint** after each. A
# checkpoint is a file from which training can be taken up again, and you will want one the first time a job
# meets its time limit. Saving needs no special care under the strategy.

# %%
import tempfile
from pathlib import Path

folder = tempfile.TemporaryDirectory()
path = Path(folder.name) / "cnn.keras"
shuffled = rows.shuffle(len(x_train), seed=0).batch(GLOBAL_BATCH, drop_remainder=True)

prepare(keras.optimizers.Adam, 0.001)
model.fit(shuffled, epochs=2, callbacks=[keras.callbacks.ModelCheckpoint(path)], shuffle=False, verbose=0)
saved = model.get_weights()

# %% [markdown]
# The copies are all equal, so the file holds just one, and says nothing about devices. Where we *open* it
# decides what we get: outside the scope, an ordinary model on one device; inside, a mirrored one. A model
# trained on four GPUs can be used on a laptop, or go on training on eight.
#
# We check the optimizer's variables as well as the weights. Adam keeps a count of its steps and two running
# averages for each weight, and its next step depends on them all.

# %%
alone = keras.models.load_model(path)
with strategy.scope():
    resumed = keras.models.load_model(path)

for opened, copies in [(alone, 1), (resumed, replicas)]:
    assert len(strategy.experimental_local_results(opened.weights[0].value)) == copies
    assert gap_between(opened.get_weights(), saved) == 0
    assert gap_between(opened.optimizer.variables, model.optimizer.variables) == 0

accuracy = np.mean(np.argmax(alone(x_test), axis=1) == y_test)
print(f"Reopened on one device after {int(alone.optimizer.iterations)} steps, with accuracy {accuracy:.3f}")
assert accuracy > 0.5

# %% [markdown]
# The real test of a checkpoint is that stopping leaves no trace. We give three more batches to the model that
# never stopped, and the same three to the one that came from the file.

# %%
for each in (model, resumed):
    each.fit(data.take(3), shuffle=False, verbose=0)
unbroken = model.get_weights()

gap = gap_between(resumed.get_weights(), unbroken)
print(f"The resumed run and the unbroken one differ by {gap:.1e}")
assert gap < 1e-5

# %% [markdown]
# Many scripts restore the weights alone, and start a new optimizer. The model's predictions are right, so all
# seems well. But Adam has lost its memory, and takes different steps.

# %%
prepare(keras.optimizers.Adam, 0.001)
model.set_weights(saved)
model.fit(data.take(3), shuffle=False, verbose=0)

astray = gap_between(model.get_weights(), unbroken) > 1e-3
print("With a new optimizer, is some weight over 0.001 from the unbroken run's?", astray)
assert astray
folder.cleanup()

# %% [markdown]
# The file does not record how far you had got through the data. That is why we handed both runs the same
# batches. In a real job, save at the end of an epoch and tell `fit` where you were with `initial_epoch`;
# expect the shuffle to differ from that of an unbroken run.
#
# ## On real GPUs
#
# Logical CPUs tell us nothing about GPU speed, so we have timed nothing. These figures are **published**, not
# measured here. They are for this CNN on MNIST over 20 epochs, from the wiki of the Shamu cluster at the
# University of Texas at San Antonio (2021, on NVIDIA K80 GPUs and an older TensorFlow).
#
# | GPUs | Global batch | Time | Accuracy |
# |---|---|---|---|
# | one K80 | 64 | 87.7 s | 0.987 |
# | four K80s | 256 | 46.2 s | 0.987 |
#
# - **Four GPUs were 1.9 times as fast as one.** Only the forward and backward passes are divided among the
#   replicas. Each still makes the whole update, the all-reduce is extra work, and one host must feed them
#   all. The smaller the model, the more those fixed costs count.
# - **The all-reduce has no queue at the first device.** Between real GPUs TensorFlow uses NVIDIA's NCCL
#   library, which can pass pieces of the gradient round a ring. Each of $n$ GPUs then sends $2(n-1)/n$ times
#   the model's size: less than twice, however many join. Lesson 03's first device sent $n-1$ times.
# - **Mirroring does not make room for a bigger model.** Every GPU holds all the weights, gradients and
#   optimizer variables. A model that does not fit must be split, as in lessons 01 and 02.
# - **Some things break the equality that we proved.** Each replica computes its own batch normalisation
#   statistics unless the layer has `synchronized=True`. An optimizer that clips does so on each replica,
#   before the sum. And `fit` weights replicas equally even when a short batch gives them unequal shares.
#   [Lesson 07](07_silent_errors.ipynb) triggers each of these and mends it.
#
# ## Key points
#
# 1. `MirroredStrategy` keeps a copy of each variable on every device, and an all-reduce of the gradients
#    keeps the copies equal. Create the model and the optimizer inside its scope.
# 2. Think in the global batch: batch the data by it, divide the loss by it, and revisit the learning rate
#    when it grows.
# 3. A checkpoint holds one copy and opens on any number of devices. To resume, you need the optimizer's state
#    as well as the weights.
#
# **Try it:** give `learning_curve` a batch of 512 and eight times the rate, with and without warm-up. Predict
# first whether linear scaling will hold better or worse than it did for four times.
#
# **Exercise:** [04 · MirroredStrategy](../exercises/04_mirrored_strategy.ipynb)
#
# **Next:** [05 · Data generators](05_data_generators.ipynb)
