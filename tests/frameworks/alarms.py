def false_alarms(tracker):
    """What a tracker says of a loop that is not as it was told, or that it could not measure."""
    run, marks = tracker.run, ("A step descends", "The loop", "could not be", "failed")
    errors = [key for row in (*run.records, *run.watched) for key in row if "error/" in key]
    return [*run.doubts, *errors, *(note for note in run.notes if any(m in note for m in marks))]
