"""Reading event files back, with TensorBoard's own loader."""

from tensorboard.backend.event_processing import event_accumulator


def load(logdir):
    everything = dict.fromkeys(event_accumulator.DEFAULT_SIZE_GUIDANCE, 0)
    return event_accumulator.EventAccumulator(str(logdir), everything).Reload()


def scalars(logdir):
    """Each curve, as a list of `(step, value)`."""
    run = load(logdir)
    return {tag: [(e.step, e.value) for e in run.Scalars(tag)] for tag in run.Tags()["scalars"]}


def histograms(logdir):
    """Each series, as a dict from step to histogram."""
    run = load(logdir)
    tags = run.Tags()["histograms"]
    return {tag: {e.step: e.histogram_value for e in run.Histograms(tag)} for tag in tags}


def texts(logdir):
    run = load(logdir)
    return {
        tag.removesuffix("/text_summary"): [
            (e.step, e.tensor_proto.string_val[0].decode()) for e in run.Tensors(tag)
        ]
        for tag in run.Tags()["tensors"]
        if tag.endswith("/text_summary")
    }
