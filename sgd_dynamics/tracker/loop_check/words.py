"""What the check says about a loop: each cause, with its cure."""

from sgd_dynamics.run.history import SCOPE

BY_HAND = (
    f"{SCOPE}the plain gradient of loss_fn, without any clipping or noise. The loop makes its "
    "gradients without backward(), and they could not be checked."
)
UNCHECKED = (
    f"{SCOPE}loss_fn as you passed it, so make sure that your loop descends just that. It could "
    "not be checked against the loop's loss ({cause})."
)
IN_PIECES, UNSEEN = (
    f"{SCOPE}loss_fn as you passed it, so make sure that your loop descends just that. Only large "
    f"differences could be found, since the loop {cause}."
    for cause in (
        "runs the model several times for one backward()",
        "is not seen to call the model. Call model(x), or first tracker.observe(batch=batch)",
    )
)
CARRIED = (
    "The gradients are not cleared between steps, so a step uses earlier ones again. Call "
    "optimizer.zero_grad() before backward()."
)
SKIPS = (
    "The loop runs some batches and then leaves them out of its steps, but all are measured. "
    "If it accumulates, call zero_grad() only once for a step. Otherwise take such examples out of "
    "the data, or make loss_fn give zero for such a batch."
)
SWITCHED = (
    "The loop sets something anew for each batch that the model or the loss reads, such as a path, "
    "a counter or a batch's indices, and only its latest value is measured. Draw it at random in "
    "forward=, or put it into the batch."
)
REMEMBERS = (
    "The model carries a state from each batch to the next, but every batch is measured from its "
    "present state. To measure such training, put each batch's starting state into the data."
)
UNFOLLOWED = "The measurements cannot follow that."
OTHER_DATA = "Its examples are not in the data that is measured. Start a tracker for the new data."
OTHER_LOSS = "On the data's own inputs, loss_fn no longer gives the loop's gradient."
PART = (
    "The loop keeps coming back to a part of the data, but all of it is measured. Pass only the "
    "data that the loop trains on, with its sampler."
)
RESEEDS = (
    "The loop sets the seed again and again, so it repeats the same noise or batches, while fresh "
    "draws are measured. Seed an evaluation inside torch.random.fork_rng()."
)
_STORED = "The loop repeats the batches of its first epoch, as itertools.cycle does"
ONE_ORDER = f"{_STORED}. So its order is a single shuffle, and not a new one in each epoch."
CYCLES = (
    f"{_STORED}, while fresh draws are measured. Iterate over the loader anew in each epoch, or "
    "pass the stored batches as a list."
)
LEFT_OUT = (
    "Epoch after epoch the loop leaves out the same examples, or changes them, but all are "
    "measured as they were passed. Pass only the data that it trains on."
)
FAVOURS = (
    "The loop draws some examples more often than others, but all count alike in what is measured. "
    "Pass a function that draws a batch as the loop does, or a loader with its sampler."
)
UNEQUAL = (
    "A step adds up pieces of unequal size with equal weights, but all examples count alike in "
    "what is measured. Weigh each piece by its size, or pass the pieces as a list."
)
GROUPED = (
    "The loop's batches hold examples that belong together, and the loss depends on that, but "
    "random batches are measured. Pass the loop's own batches, as a list."
)
AS_PASSED = (
    f"{SCOPE}the data as you passed it. The loop seems to change its batches, as mixup or "
    "augmentation does, or to take some from other data. That is left out. To include it, pass the "
    "change as prepare=, or as the data a function that draws a batch as the loop does."
)
HIGHER, MILDER = (
    f"{SCOPE}the data as you passed it, but at the same weights the loop's loss is clearly {way}. "
    "So the loop takes other examples, changes them otherwise, or has another loss. Pass just the "
    "data, prepare= and loss_fn that it uses."
    for way in ("higher", "lower")
)
OTHER_SET = (
    f"{SCOPE}the data as you passed it, but the loop reads a data set with other examples or "
    "another augmentation. Pass the loop's own loader."
)
DORMANT = (
    f"{SCOPE}loss_fn, but the loop's loss has a further penalty or hinge. That was idle in the "
    "steps that were checked, yet can hold much curvature. Unless its factor is 0, put it into "
    "loss_fn."
)
TAIL = (
    f"{SCOPE}the first {{rows:,}} rows from step {{step:,}} on, as the loop never takes the rest. "
    "Earlier records are for all rows. To avoid that, pass only the rows that it takes."
)
LOWER = (
    "Over whole epochs the loop's loss is under a third of loss_fn's. If it clamps, fills in "
    "or leaves out rare values, pass that as prepare=."
)
OFFSET = (
    f"{SCOPE}loss_fn, which differs from the loop's loss by a constant. Only the loss itself shows "
    "that: the gradients and the curvature are the same."
)
ON_AVERAGE = (
    "The steps could not be repeated exactly, as when the loss draws random numbers. So they were "
    "compared with it only on average."
)
EASIER = (
    "The loop's loss is far lower than loss_fn's on the data as it was passed, which augmentation "
    "does not explain. If it changes its inputs or targets, pass that as prepare=."
)
TARGETS = "The loop gives the data's inputs other targets than the data has."
GROWING = (
    "The loop's gradient has slowly parted from that of loss_fn. So it has a term that starts "
    "from zero, such as a pull towards the first model, or a schedule. Put that into loss_fn."
)
FIXED_CHANGE = (
    "The loop does not train on loss_fn and the data as they were passed, and nothing random "
    "explains that. Pass its change of the batches as prepare=, or else its own data and loss."
)
# These take some steps to show, but have held all along.
FROM_THE_START = SWITCHED, FIXED_CHANGE, EASIER
SOME_BATCHES = (
    "On some batches the loop's loss is not loss_fn's, as when it weighs rare cases or adds a term "
    "now and then. Pass the loop's own loss."
)
SOME_ROWS = (
    "The loop changes or drops some inputs, as clamping outliers does, or has more data than was "
    "passed. Pass the change as prepare=, or the loop's own loader."
)
RESCALED = (
    "After backward the loop enlarges the gradient by a factor that varies, as normalizing it does."
)
_BEFORE_BACKWARD = "Divide the loss before backward() instead."
DIVIDES = (
    "After backward the loop divides the gradient by a number that varies, such as a sum of "
    f"weights, and the measured loss lacks that. {_BEFORE_BACKWARD}"
)
DIVIDED = (
    "After backward the loop multiplies the gradient by {factor:.3g}, which passed for clipping "
    "until step {step:,}. Earlier values lack that factor, and their records are marked by "
    f"loop/differs. {_BEFORE_BACKWARD}"
)
ALL_CLIPPED = (
    f"{SCOPE}the sum that backward() gets, over a step's examples or batches. Every step was "
    "clipped, which would hide a division of the gradients. If your loop has one, divide the loss "
    "before backward() instead."
)
NOT_FINITE = (
    "The loss is not finite on some of the data, though the loop's first loss is. If the loop "
    "fills in or leaves out missing values, pass that as prepare=. Otherwise remove those examples."
)
LATELY = (
    "In its latest steps the loop's loss was no longer that of loss_fn. Put what changes, such as "
    "a temperature or a weight, into loss_fn."
)
LEFT_OFF = (
    "The loop's loss is far lower than that of the augmented data that is measured. If the loop "
    "turns the augmentation off, as for its last epochs, turn it off inside prepare=. If it "
    "takes only some of the rows, pass only those."
)
LATER_CHANGE = "It now changes its inputs, and nothing random explains that. Pass that as prepare=."
ADVERSARIAL = (
    "The loop makes its inputs from a gradient, as adversarial training does, but the data's own "
    "are measured. Put that step into forward=."
)
