"""The fixed parts of the batch script. They are shell, because a container may lack SLURM's commands.

What SLURM does, by its manual and as the tests see it in version 22.05:

| Event                             | Signals                        | `scontrol show job` then has      |
|-----------------------------------|--------------------------------|-----------------------------------|
| The time limit is near            | USR1 to the script             |                                   |
| Preemption with a `GraceTime`     | TERM to the steps alone        | PreemptTime                       |
| The same, with `send_user_signal` | USR1 to the script             | The same                          |
| Preemption without one            | TERM to all, and `KillWait`    | Restarts + 1, or else PreemptTime |
| `scancel`                         | TERM to all, and `KillWait`    | An EndTime sooner than was due    |
| A node fails, under `--no-kill`   | None. Its `srun` exits with 0. | A NodeList without that node      |

A job that exits within its grace time counts as completed, so it has to requeue itself.
"""

SIZES = r"""
unset "${!SINFO_@}" "${!SQUEUE_@}" "${!SCANCEL_@}"  # a user's defaults would filter what we ask for
unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU
unset SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_PER_TASK
export SLURM_EXPORT_ENV=ALL  # after `sbatch --export=NONE`, no step would get cluster.env or what setup did
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Nodes may differ, so every step is sized for the smallest.
cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | head -1)
# SLURM rounds a step up to whole cores, and a step that then does not fit would never start.
threads=$(sinfo --all -hN -n "$SLURM_JOB_NODELIST" -o %Z | grep -oE '^[1-9][0-9]*' | sort -n | tail -1)
[[ $threads ]] || threads=$(LC_ALL=C lscpu | awk '/Thread.s. per core/ {print $NF}')  # sinfo may be private
((threads > 0)) || threads=1
cores=$((cpus / threads))
"""

FUNCTIONS = r"""
say() { echo "areal-bus: $*" >&2; }
running() { kill -0 $controller 2>/dev/null; }
state_is() { [[ $address ]] && grep -qsE "\"state\":\"($1)\"" "$status_file"; }  # not an earlier job's
is_called_off() { grep -qsx "$SLURM_JOB_ID" "$called_off"; }
halt() { halted=1; { [[ $address ]] && stop "$@" || kill $controller; } &>/dev/null & }
fail() { say "error: $1"; failed=1; halt --error "$1"; }
field() { [[ $job =~ [[:space:]]$1=([^[:space:]]*) ]] && echo "${BASH_REMATCH[1]}"; }

step() {  # ROLE NODE SRUN_ARGUMENTS...
  srun --job-name="$1" --nodes=1 --ntasks=1 --nodelist="$2" "${@:3}" >>"$logs/$1-$2.log" 2>&1 </dev/null &
  steps[$!]="$1 $2"
}

partitions_grace_time() {
  scontrol show config | grep -q '^PreemptType.*partition_prio' &&
    scontrol --all show partition "$(field Partition)" | sed -n 's/.* GraceTime=\([0-9]*\).*/\1/p'
}

# `due` is when SLURM itself would end the job. If the job ends sooner, its user has cancelled it.
ask_slurm() {
  job=$(SLURM_TIME_FORMAT=%s scontrol --all show job "$SLURM_JOB_ID" | tail -n +2)  # without the job's name
  [[ $job ]] || return
  if [[ ! $preempted && $(field PreemptTime) == [0-9]* ]]; then
    preempted=1 requeue="the job is preempted" due=$(($(field PreemptTime) + $(partitions_grace_time) + 0))
    rm -f "$starts"
  fi
  local end=$(field EndTime)
  if (($(field Restarts) + 0 > SLURM_RESTART_COUNT + 0)); then
    [[ $requeued ]] || rm -f "$starts"  # SLURM's own doing
    requeued=1
  elif [[ ! $(field JobState) =~ COMPLETING|CANCELLED|PREEMPTED|TIMEOUT ]]; then
    [[ $end == [0-9]* ]] && due=$end  # it is Unknown for a job with no time limit, even in a grace time
  elif [[ ! $requeue ]] || { [[ $end == [0-9]* ]] && ((end < due)); }; then
    cancelled=1
  elif [[ ! $cancelled ]]; then
    requeue_now  # SLURM is ending the job, and may kill us before the checkpoint is done
  fi
}

requeue_now() {
  [[ $requeued ]] || is_called_off || state_is 'finished|failed' && return
  say "requeueing, because $requeue"
  scontrol requeue "$SLURM_JOB_ID" && requeued=1
}

step_ended() {  # ROLE NODE STATUS
  local why="the $1 step exited with status $3 on $2" is_lost=
  if [[ $1 == check ]]; then
    why=$(tail -n 5 "$logs/check-$2.log" | sed -n 's/^error: //p' | tail -1)
    (($3 == 2)) && fail "${why:-the check of $2 failed. See $logs/check-$2.log}"
    return
  fi
  ask_slurm
  [[ $requeue$requeued$cancelled ]] || state_is 'stopping|stopped|finished|failed' && return
  (($3 == 143)) && is_lost=1  # SIGTERM
  if [[ $job ]] && ! scontrol show hostnames "$(field NodeList)" | grep -qxF "$2"; then
    why="node $2 has failed" is_lost=1
  fi
  if [[ $1 != trainer && " ${steps[*]}" == *" $1 "* ]]; then
    say "$why. The run goes on without its $1."
  elif [[ $is_lost ]]; then
    requeue="$why, and the run cannot go on without its $1" lost=1
  else
    fail "$why, and the run cannot go on without it. See $logs/$1-$2.log"
  fi
}

# With --no-kill, SLURM keeps the job running even when this script's own node has failed.
# So the other nodes take turns to look for that.
watch_for_the_loss_of() {  # NODE LOG
  sleep $((10 * SLURM_PROCID))
  while sleep $((10 * SLURM_NTASKS)); do
    left=$(squeue --all -h -j "$SLURM_JOB_ID" -t RUNNING -o %N) && [[ $left ]] || continue
    left=$(scontrol show hostnames "$left") && ! grep -qxF "$1" <<<"$left" || continue
    echo "areal-bus: requeueing, because node $1 has failed, and the controller with it" >>"$2"
    scontrol requeue "$SLURM_JOB_ID" || scancel --state=RUNNING "$SLURM_JOB_ID"
  done >/dev/null 2>&1
}

declare -a steps=()
address= job= due=$((1 << 62)) warned= terminated= halted= ending=
failed= lost= preempted= cancelled= requeue= requeued=
is_called_off && { say "the run was stopped while this job was queued."; exit 0; }
# A job that never gets past one checkpoint would requeue for ever. A preemption begins the count anew.
checkpoint=$(ls "$checkpoints" 2>/dev/null | grep -xE '[0-9]+' | sort -n | tail -1)
echo "$SLURM_JOB_ID $checkpoint" >>"$starts"
if (($(grep -cxF "$SLURM_JOB_ID $checkpoint" "$starts") > max_restarts + 1)); then
  say "error: the job has requeued more than recovery.max_restarts times with no checkpoint after" \
    "step ${checkpoint:-0}. Its log gives each reason. If it ran out of time, raise cluster.sbatch.time."
  rm -f "$job_file" "$starts"
  exit 1
fi
echo "$SLURM_JOB_ID" >"$job_file"
# Traps only take notes, because bash can crash when one trap interrupts another.
trap 'warned=1' USR1
trap 'terminated=1' TERM
"""

AWAIT_THE_ADDRESS = r"""
while running && [[ ! -s $address_file && ! $warned$terminated ]]; do sleep 0.2; done
running && [[ -s $address_file ]] && address=$(<"$address_file")
is_called_off && halt  # `stop` may have come before there was a controller to tell
"""

WATCH_THE_FIRST_NODE = r"""
srun --job-name=watch --nodes=$((${#nodes[@]} - 1)) --ntasks=$((${#nodes[@]} - 1)) \
  --exclude="$SLURMD_NODENAME" --overlap --exact --cpus-per-task=1 --mem=0 --gres=none \
  --no-kill --kill-on-bad-exit=0 --wait=0 bash -c "$(declare -f watch_for_the_loss_of)"'
  watch_for_the_loss_of "$@"' watch "$SLURMD_NODENAME" "$logs/slurm-$SLURM_JOB_ID.log" \
  &>/dev/null </dev/null &
"""

SUPERVISE = r"""
ask_slurm
while running; do
  if [[ $warned$terminated || ( $requeue$requeued$cancelled && ! $halted ) ]]; then
    # A run that is stopping already was stopped by its user.
    state_is stopping || [[ ! $warned ]] || requeue=${requeue:-its time is nearly up}
    [[ $terminated && ! $halted ]] && halt  # first, because only KillWait is left
    warned= terminated=
    ask_slurm
    [[ $halted ]] || halt
  elif [[ ! $halted ]] && state_is 'stopping|stopped|finished|failed'; then
    [[ $ending ]] || ask_slurm
    ending=1
  elif [[ ! $halted ]]; then
    for pid in "${!steps[@]}"; do
      kill -0 $pid 2>/dev/null && continue
      wait $pid
      ended="${steps[pid]} $?"
      unset 'steps[pid]'
      step_ended $ended
      [[ $requeue$requeued$cancelled && ! $halted ]] && halt
      [[ $halted ]] && break
    done
  fi
  sleep 0.5
done
trap '' TERM USR1
wait $controller
status=$?
[[ $requeued$cancelled ]] || ask_slurm
[[ $requeue && ! $cancelled && ! $failed ]] && requeue_now
[[ $requeued ]] && exit $status
rm -f "$job_file"
[[ $lost ]] && ! is_called_off && state_is stopped && { say "error: $requeue."; failed=1; }
((status == 0 && failed)) && status=1
exit $status
"""
