"""`convlib inspect`: what a model, an adapter or a GGUF file holds, from its headers alone."""

import json
from dataclasses import replace

from convlib.reports.inspect.checkpoint import checkpoint_contents
from convlib.reports.inspect.contents import Contents
from convlib.reports.inspect.screen import screen
from convlib.sources.checkpoint import Reading
from convlib.sources.listing import legible
from convlib.sources.location import Location, list_location
from convlib.sources.roles import gguf_source
from convlib.sources.weights import SHARD_NAME, every_file


def inspect(location: Location, as_json: bool) -> int:
    """Print the report. The exit status is 1 for a broken model."""
    contents = read_contents(location)
    print(json.dumps(contents.as_json()) if as_json else screen(contents))
    return 1 if contents.problems else 0


def read_contents(location: Location) -> Contents:
    """Raises ConvlibError only where there is nothing to show."""
    listing, source = list_location(location, stream=True), legible(str(location))
    is_shard = bool(listing.named and SHARD_NAME.fullmatch(listing.named))
    reading = Reading(listing, lenient=True, fetches=False, weights=every_file(listing) if is_shard else None)
    model = reading.read("either")
    if gguf_source(listing):
        from convlib.reports.inspect.gguf import gguf_contents

        contents = gguf_contents(source, reading)
    else:
        if not reading.weights:
            # It is not known which files are meant, so all are shown.
            found = Reading(listing, lenient=True).read_weights(every_file(listing))
            model = replace(model, tensors=found.tensors, weight_files=found.weight_files)
        if not model.tensors and not (model.config and model.weight_files and not listing.named):
            raise reading.faults[0].error
        contents = checkpoint_contents(source, model, reading, is_shard)
    return replace(contents, fates={legible(path): fate.value for path, fate in reading.fates.items()})
