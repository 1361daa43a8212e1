# %% [markdown]
# # 00 · Your machine
#
# > *TensorFlow takes every GPU on the node. How do I see which are free, and take only mine?*
#
# Left to itself, TensorFlow claims nearly all the memory of every GPU it can see, even if it then computes on
# only one. On your own workstation that is untidy. On a **node**, one computer of a shared **cluster**, it
# locks your colleagues out. So before we train anything, we learn to look at a machine and take a fair part
# of it.
#
# **Time:** 20 minutes. **You need:** to have trained a Keras model on one device. You do not need a GPU.
#
# By the end you can:
#
# - see which GPUs a machine has, which are busy, and which are yours;
# - start TensorFlow on just the devices you chose;
# - check where an operation really ran.
#
# Run each cell with **Shift+Enter**, from the top. The outputs you see now were saved on a machine without
# a GPU; yours will replace them.

# %% [markdown]
# ## What is in the machine?
#
# Asking TensorFlow would start it, and we are not ready for that. Instead we ask NVML, the part of the
# NVIDIA driver behind the `nvidia-smi` command. It reports on every GPU without taking anything from one.

# %%
import mgpu_lessons as mgpu

gpus = mgpu.list_gpus()
print("\n".join(map(str, gpus)) or "No NVIDIA GPU here.")

# %% [markdown]
# So that we all have the same thing to reason about, here is an imaginary node with four GPUs. Someone is
# already hard at work on the first.

# %%
GiB = 2**30
node = [
    mgpu.Gpu(0, "GPU-a1f0", "Example 16GB", 16 * GiB, memory_free=1 * GiB, utilization=97),
    mgpu.Gpu(1, "GPU-b2e1", "Example 16GB", 16 * GiB, memory_free=16 * GiB, utilization=0),
    mgpu.Gpu(2, "GPU-c3d2", "Example 16GB", 16 * GiB, memory_free=16 * GiB, utilization=0),
    mgpu.Gpu(3, "GPU-d4c3", "Example 16GB", 16 * GiB, memory_free=16 * GiB, utilization=0),
]
print(*node, sep="\n")

# %% [markdown]
# ## Which GPUs are mine?
#
# A free GPU is not necessarily yours. On a cluster, a *scheduler* such as Slurm hands GPUs to **jobs**, the
# programs that people have queued, and tells each job which ones it got through the environment variable
# `CUDA_VISIBLE_DEVICES`. We call that value the **grant**. A program sees only the GPUs that the grant lists,
# and numbers them afresh from zero.
#
# **Predict:** your job on the imaginary node starts with `CUDA_VISIBLE_DEVICES=3,1`, and you put a layer on
# the device that TensorFlow calls `GPU:0`. Which GPU gets warm? Decide before you run the next cell.


# %%
def explain(grant):
    visible = mgpu.visible_gpus(grant, node)
    names = [f"GPU:{i} is physical {gpu.index}" for i, gpu in enumerate(visible)]
    print(f"{grant!r:>12} → {', '.join(names) or 'no GPUs'}")


explain("3,1")

# %% [markdown]
# Physical GPU 3. Every GPU therefore has two numbers: the **physical** one that `nvidia-smi` shows, and
# **TensorFlow's name** for it, which only counts places in the grant. This is a kindness, since a script
# written for `GPU:0` and `GPU:1` then runs on whichever two GPUs it is given.
#
# The variable has a few sharp edges. Look at the difference between unset (`None`) and empty, and at what
# one bad entry does to the entries after it.

# %%
for grant in [None, "", "0,2,-1,1", "2,7,3", "GPU-c3"]:
    explain(grant)

# %% [markdown]
# The last form names a GPU by the start of its UUID, a serial number that never changes. Physical numbers
# are less dependable: some clusters renumber each job's GPUs from zero, and others do not.
#
# ### The usual mistake
#
# Countless scripts begin with `os.environ["CUDA_VISIBLE_DEVICES"] = "0"`, meaning "one GPU is enough for
# me". But that line does not choose *among* your GPUs. It replaces the grant.

# %%
granted = mgpu.visible_gpus("3,1", node)
taken = mgpu.visible_gpus("0", node)

print("The script now uses", taken[0])
print("Is that one of ours?", taken[0] in granted)

# %% [markdown]
# On a cluster that does not fence jobs off from one another, we have just moved into someone else's GPU, and
# both jobs may run out of memory. The rule is simple: **under a scheduler, never set
# `CUDA_VISIBLE_DEVICES`.** Choose among the GPUs that it leaves you.
#
# ## Taking only what you need, by hand
#
# TensorFlow has a setting for that choice, and another that makes it take memory as the need arises
# instead of all at once. This is all that a polite script requires:
#
# ```python
# mine = tf.config.list_physical_devices("GPU")[:2]       # the first two of the grant
# tf.config.set_visible_devices(mine, "GPU")              # leave the others alone
# for gpu in mine:
#     tf.config.experimental.set_memory_growth(gpu, True)
# ```
#
# A third setting is what lets this course run anywhere. TensorFlow can cut one physical device into several
# **logical devices**. Each has its own name and its own variables, and TensorFlow plans work and copies
# between them as it would between separate GPUs. It can do this to a CPU too:
#
# ```python
# cpu = tf.config.list_physical_devices("CPU")[0]
# tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
# ```
#
# These settings can be made only once, before TensorFlow's first operation. That is why we have only read
# them. We spend our one chance on `mgpu.setup()`, which makes these same calls to suit the machine.

# %% [markdown]
# ## Choose your devices
#
# With GPUs, the picker below lists them with their memory and load. Tick the ones you want, or let it take
# the freest; those outside your grant cannot be ticked. Without GPUs, it asks how many logical devices you
# would like. Two are enough.
#
# Your choice is saved as you make it, and the later lessons use it. The few pages that need more devices ask
# for them themselves.

# %%
mgpu.pick_gpus()

# %% [markdown]
# Now start TensorFlow. Every lesson begins with this call, *before* `import tensorflow`. The option
# `precise=True` gives up some GPU speed for arithmetic that repeats exactly, which we want whenever we
# compare two results. It also turns off XLA, a compiler that Keras would otherwise use on a single GPU. So
# leave it out when you measure speed.

# %%
rt = mgpu.setup(precise=True)

import keras
import numpy as np
import tensorflow as tf

# %% [markdown]
# That one line tells you which of three modes you are in:
#
# | `rt.kind` | When | `rt.devices` |
# |---|---|---|
# | `"gpu"` | you have as many GPUs as you asked for | real GPUs |
# | `"shared-gpu"` | you have some, but too few | one GPU, cut into logical ones |
# | `"cpu"` | you have none | logical CPUs |
#
# The lessons never spell out a device's name. They use `rt.devices` for the devices that compute, and
# `rt.host` for the CPU that reads the data and feeds them. Without GPUs, one extra logical CPU plays the
# host. So the same code, and the same checks, hold in all three modes.

# %%
print("kind:   ", rt.kind)
print("devices:", rt.devices)
print("host:   ", rt.host)

# %% [markdown]
# What if you change your mind? TensorFlow has started, so it is too late for this *kernel*, the Python
# process behind the notebook.

# %%
try:
    mgpu.setup(devices=len(rt.devices) + 1)
except mgpu.MgpuError as error:
    print(error)

# %% [markdown]
# ## Where did it run?
#
# `with tf.device(name):` asks for the operations inside it (*ops*, for short) to run on that device. Every
# tensor remembers where it lives, so we can check.

# %%
for device in rt.devices:
    with tf.device(device):
        product = tf.ones([2, 2]) @ tf.ones([2, 2])
    print(f"asked for {device}, got {product.device}")
    assert product.device.endswith(device)

# %% [markdown]
# Checking is a habit worth having, because a request is not a promise. Ask for a GPU that does not exist:

# %%
with tf.device("GPU:99"):
    product = tf.ones([2, 2]) @ tf.ones([2, 2])
print(product.device)

# %% [markdown]
# No error, and no warning. TensorFlow quietly ran the op somewhere else. A "multi-GPU" script can run like
# this for months on one device. Lesson 01 explains the behaviour and how to turn it off.
#
# Reading `.device` works for one tensor, but a training step has hundreds. For those the course has an
# instrument, `mgpu.xray`. To try it, we make a network of two layers and put one on each of two devices. In
# it, `tf.name_scope` places nothing: it only labels the ops for the picture.

# %%
keras.utils.set_random_seed(0)
first, second = rt.devices[:2]
with tf.device(first):
    w1 = tf.Variable(tf.random.normal([784, 256], stddev=0.05), name="w1")
with tf.device(second):
    w2 = tf.Variable(tf.random.normal([256, 10], stddev=0.05), name="w2")


# %%
def two_layers(images):
    with tf.device(first), tf.name_scope("hidden"):
        hidden = tf.nn.relu(images @ w1)
    with tf.device(second), tf.name_scope("output"):
        return hidden @ w2


# %% [markdown]
# It needs something to look at. The course comes with a sample of Fashion-MNIST: small grey pictures of
# clothes in ten classes, made and labelled at Zalando. It needs no download.

# %%
train, test = mgpu.load_data()
images, labels = next(iter(train.batch(64)))
print(f"{len(train):,} images to train on and {len(test):,} to test; one batch has shape {images.shape}")

# %%
import matplotlib.pyplot as plt

plt.style.use("mgpu_lessons.course")
figure, panels = plt.subplots(1, 8, figsize=(7.5, 1.2))
for panel, image, label in zip(panels, images, labels, strict=False):
    panel.imshow(image, cmap="gray_r")
    panel.set_title(f"class {label}", loc="center", fontsize=9, fontweight="normal")
    panel.set_axis_off()
plt.show()

# %% [markdown]
# **Predict:** the hidden layer turns each of our 64 images into 256 numbers of 4 bytes each. How many bytes
# must travel from the first device to the second?

# %%
batch = images.numpy().reshape(64, 784).astype("float32") / 255
picture = mgpu.xray(two_layers, batch)
picture

# %% [markdown]
# Each device is a lane, and the step reads from left to right. A block is a layer's work, in the lane where
# it really ran. An arrow is a copy from one device to another, with its measured size. Here the arrow
# carries the hidden layer's output across. The weights stay where they are, and each lane says how many bytes
# of them it holds.
#
# The picture is drawn from data that we can query, so we can hold it to our prediction.

# %%
sent = sum(t.nbytes for t in picture.transfers if (t.src, t.dst) == (first, second))
print(f"{sent:,} bytes went from {first} to {second}")
assert sent == 64 * 256 * 4

# %% [markdown]
# One last check, and it is the one that every lesson will make in some form. Spreading work over devices
# should change *where* it happens and nothing else. The answer must be the one that a single device gives.

# %%
with tf.device(first):
    alone = tf.nn.relu(batch @ w1) @ w2

gap = np.abs(two_layers(batch) - alone).max()
print(f"The outputs of two devices and of one differ by {gap:.1e}")
assert gap < 1e-5

# %% [markdown]
# ## On real GPUs
#
# - **What carries over** from logical devices: where each op runs, how many bytes cross between devices, and
#   the numbers that training produces, to rounding.
# - **What does not:** speed. Logical devices share one processor, so two of them are no faster than one.
#   Whenever a lesson times something, it says what the time can and cannot tell you.
# - **An open notebook keeps its GPU memory**, even while idle, and closing its tab does not end it. When you
#   finish a lesson, choose *Kernel ▸ Shut Down Kernel*.
# - **If you have a GPU and `setup()` does not use it**, it warns you and gives the reason. Run `mgpu doctor`
#   in a terminal (*File ▸ New ▸ Terminal*) for a full report to show your instructor.
#   `mgpu doctor --course` also runs the checks of every lesson on your devices.
#
# ## Key points
#
# 1. `CUDA_VISIBLE_DEVICES` says which GPUs are yours, and TensorFlow numbers those from zero. Under a
#    scheduler, choose within it and never overwrite it.
# 2. Devices are fixed when TensorFlow starts. Call `mgpu.setup()` first, and restart the kernel to change
#    them.
# 3. Asking for a device does not prove that you got it. Check with `.device` or `mgpu.xray`.
#
# **Try it:** swap `first` and `second` where they are defined, and run the cells from there again. Before you
# do, predict which tensors will cross now, and why the assertion on the bytes still holds.
#
# **Next:** [01 · Device pinning](01_device_pinning.ipynb)
