from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_events(folder):
    """Everything in a folder's event files, as TensorBoard reads it."""
    return EventAccumulator(str(folder), size_guidance={"images": 0, "scalars": 0}).Reload()


def scalars(folder, tag=None):
    """`{step: value}` for one tag, or `{tag: {step: value}}` for all."""
    events = read_events(folder)
    found = {
        name: {event.step: event.value for event in events.Scalars(name)}
        for name in events.Tags()["scalars"]
    }
    return found if tag is None else found[tag]
