"""python -m sddm_fast.evaluate"""

from pathlib import Path
from typing import Annotated

import typer

from sddm_fast.command import Bands, Device, Key, Layout, application, comma_list, option
from sddm_fast.errors import InputError
from sddm_fast.io.terminal import say

PHOTOS, SURVEYS = "Pictures", "Survey data"


def evaluate(
    outputs: Annotated[Path, typer.Argument(help="The results: a folder or a stack.")],
    source: Annotated[Path | None, option("What they were made from, paired by name.")] = None,
    target: Annotated[
        Path | None, option("Real pictures or their statistics; for survey data, the truth.")
    ] = None,
    json: Annotated[Path | None, option("Write the scores here.")] = None,
    plot: Annotated[
        Path | None, option("Write histograms here; by default beside the JSON.")
    ] = None,
    features: Annotated[
        str, option("inception, dinov2, or (the default) inception,dinov2.", PHOTOS)
    ] = "inception,dinov2",
    inception_weights: Annotated[str | None, option("pytorch-fid's weights file.", PHOTOS)] = None,
    dinov2_weights: Annotated[
        str | None, option("A folder that holds dinov2-small.", PHOTOS)
    ] = None,
    save_statistics: Annotated[
        Path | None, option("Keep the target's features, for --target.", PHOTOS)
    ] = None,
    crop: Annotated[bool, option("The results were made with --crop.", PHOTOS, "--crop")] = False,
    aperture: Annotated[float, option("The radius for fluxes, in arcseconds (3).", SURVEYS)] = 3.0,
    pixel_scale: Annotated[float, option("The results', in arcseconds (0.198).", SURVEYS)] = 0.198,
    bands: Bands = None,
    key: Key = None,
    layout: Layout = None,
    device: Device = "auto",
) -> None:
    """Score results against their sources and their target."""
    known = {"inception": inception_weights, "dinov2": dinov2_weights}
    if not source and not target:
        raise InputError("give --source, --target or both")
    if not set(comma_list(features)) <= set(known) or not (aperture > 0 and pixel_scale > 0):
        raise InputError(
            "--features takes inception and dinov2; --aperture and --pixel-scale are positive"
        )
    if save_statistics and save_statistics.exists():
        raise InputError(f"{save_statistics} exists: give --save-statistics a new name")

    from sddm_fast.io.atomic import write_json
    from sddm_fast.io.images import ReadOptions
    from sddm_fast.metrics import report
    from sddm_fast.metrics.evaluation import Evaluation
    from sddm_fast.models.loading import find_device

    evaluation = Evaluation(
        outputs, ReadOptions(crop=crop, key=key, layout=layout), comma_list(bands)
    )
    if not evaluation.outputs.pictures:
        evaluation.score_photometry(source, target, aperture / pixel_scale)
        evaluation.notes.append(f"medians, in a radius of {aperture}″ at {pixel_scale}″ a pixel")
    else:
        if source:
            evaluation.score_faithfulness(source)
        if target:
            weights = {name: known[name] for name in comma_list(features)}
            evaluation.score_realism(target, weights, find_device(device), save_statistics)
    say(report.table(evaluation))
    if json:
        write_json(json, report.summary(evaluation))
    if evaluation.per_image and (path := plot or (json and json.with_suffix(".png"))):
        report.plot(evaluation, path)


if __name__ == "__main__":
    application(evaluate)()
