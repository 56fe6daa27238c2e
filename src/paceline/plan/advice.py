"""Choose among a job's options: how many GPUs, what batch, and how many workers."""

from collections.abc import Sequence

from paceline.plan import forecast, instructions
from paceline.plan.forecast import Setting
from paceline.plan.job import Job
from paceline.plan.model import Cluster
from paceline.plan.record import Advice, Row

_WORTH = 0.7  # the least efficiency at which GPUs are recommended
_GAIN = 1.25  # that a larger batch must bring, since it changes the training
_REPLAY_GAIN = 1.05
# The total batch may grow by the first, or by the number of GPUs up to the second. ResNet-50 keeps
# its accuracy from 256 to 8,192.
_FREE_GROWTH, _MOST_GROWTH = 4, 32
_FEWEST_UPDATES = 16  # an epoch


def advise(job: Job, setting: Setting, clusters: Sequence[Cluster]) -> Advice:
    options = _Options(job, setting)
    single = options.best_alone()
    candidates = [options.best_on(each, single.total_batch) for each in clusters if each.gpus > 1]
    several = [row for row in candidates if row is not None]
    faster = [row for row in several if row.samples_per_s > _GAIN * single.samples_per_s]
    worthy = [row for row in faster if row.efficiency >= _WORTH]
    chosen = max(worthy, key=lambda row: row.gpus, default=single)
    beyond = min((r for r in several if r.gpus > chosen.gpus), key=lambda r: r.gpus, default=None)
    return Advice(
        gpus=chosen.gpus,
        batch_per_gpu=chosen.batch_per_gpu,
        total_batch=chosen.total_batch,
        largest_batch=options.largest,
        workers=chosen.workers,
        learning_rate=instructions.learning_rate(job, chosen),
        reason=instructions.reason(chosen, beyond, options.alone(job.total_batch)),
        changes=list(instructions.changes(job, chosen)),
        warnings=list(instructions.warnings(job, chosen)),
        command=instructions.command(job, chosen),
        prediction=chosen,
    )


class _Options:
    def __init__(self, job: Job, setting: Setting) -> None:
        self._job, self._setting = job, setting
        self.largest, self._largest_replayed = self._fitting(False), self._fitting(True)

    def best_alone(self) -> Row:
        best = self.alone(self._job.total_batch)
        knows_batch = self._job.view.phase.batch > 0
        while knows_batch and 2 * best.total_batch <= self._most(1):
            larger = self.alone(2 * best.total_batch)
            is_whole = larger.total_batch == 2 * best.total_batch
            if not is_whole or larger.samples_per_s < _GAIN * best.samples_per_s:
                break
            best = larger
        return best

    def best_on(self, cluster: Cluster, single_batch: int) -> Row | None:
        """With the smallest total batch that is efficient. Failing that, the fastest."""
        job, rows = self._job, []
        least = cluster.gpus * job.unit
        totals = (job.total_batch, cluster.gpus * job.batch, cluster.gpus * single_batch)
        evenly = {min(each, self._most(cluster.gpus)) // least * least for each in totals}
        for total in sorted(evenly - {0}):
            row = self._faster(cluster, total)
            # One GPU could take a larger batch too, and its gain from that is not the cluster's.
            sizes = {row.batch_per_gpu, total, min(total, self._largest_replayed or total)}
            alone = max(self.alone(size).samples_per_s for size in sizes)
            row.efficiency = min(1.0, row.samples_per_s / cluster.gpus / alone)
            rows += [row] if row.fits is not False else []
        best = max(rows, key=lambda row: row.samples_per_s, default=None)
        return next((row for row in rows if row.efficiency >= _WORTH), best)

    def alone(self, batch: int) -> Row:
        return self._faster(self._setting.cluster(1), min(batch, self.largest or batch))

    def _faster(self, cluster: Cluster, total: int) -> Row:
        """`paceline run` does all that `nn.DataParallel` does, so that is never the choice."""
        job, setting = self._job, self._setting
        tunes = job.loader is not None and not job.loader.by_keras  # `fit` has no such setting
        written = forecast.row(job, setting, "ddp", cluster, total, tunes)
        paced = forecast.row(job, setting, "paceline", cluster, total, tunes)
        if instructions.uses_ddp(job) and cluster.gpus > 1 and cluster.nodes == 1:
            return written
        is_rewrite = instructions.uses_data_parallel(job) and cluster.gpus > 1
        least = written.samples_per_s * (1 / _REPLAY_GAIN if is_rewrite else _REPLAY_GAIN)
        return paced if paced.samples_per_s > least and paced.fits is not False else written

    def _fitting(self, replayed: bool) -> int | None:
        job, capacity = self._job, self._setting.memory_bytes
        if job.memory is None or capacity is None or not job.view.phase.batch:
            return None
        return job.memory.largest_batch(job.batch, job.unit, capacity, replayed)

    def _most(self, gpus: int) -> int:
        """The largest total batch that may be recommended."""
        job = self._job
        most = min(max(_FREE_GROWTH, gpus), _MOST_GROWTH) * job.total_batch
        if job.epoch_samples:
            steps = job.epoch_samples // job.total_batch
            most = min(most, steps // (_FEWEST_UPDATES if job.trains else 1) * job.total_batch)
        return max(most, job.total_batch)
