# shellcheck shell=bash
# A slice in Google's cloud. Every call of gcloud is in this file.
# shellcheck disable=SC2154 # tpu.sh sets name, zone, project, dry_run and scratch.

POLL_SECONDS=30

# Prints a command so that it can be pasted into a shell.
show() {
  local word line=''
  for word; do
    case $word in
      *\'*) line+=" $(printf %q "$word")" ;;
      *[!A-Za-z0-9_@%+=:,./-]*) line+=" '$word'" ;;
      *) line+=" $word" ;;
    esac
  done
  printf '%s\n' "${line# }"
}

tpus() {
  set -- gcloud compute tpus "$@" ${zone:+"--zone=$zone"} ${project:+"--project=$project"}
  if $dry_run; then show "$@"; else "$@"; fi
}

# Fixes zone and project for good, so that a watcher never follows a change of gcloud's defaults.
locate_slice() {
  if $dry_run; then return; fi
  command -v gcloud >/dev/null || refuse "gcloud is not on the PATH. Install the Google Cloud CLI."
  [[ $zone ]] || zone=$(gcloud config get-value compute/zone 2>/dev/null) || true
  [[ $zone ]] || refuse "Give --zone=ZONE, or run: gcloud config set compute/zone ZONE"
  [[ $project ]] || project=$(gcloud config get-value project 2>/dev/null) || true
  [[ $project ]] || refuse "Give --project=PROJECT, or run: gcloud config set project PROJECT"
  # Holds the arguments that created the slice. Without it, a slice is never replaced.
  recipe=${XDG_STATE_HOME:-$HOME/.local/state}/mage-jax/slices/${project}_${zone}_$name
}

# describe KIND FIELDS: the fields, separated by tabs, or nothing if there is no such resource.
# Any other failure says nothing about the slice, and must not be taken for its absence.
describe() {
  if tpus "$1" describe "$name" "--format=value($2)" 2>"$scratch/error"; then return; fi
  if grep -q NOT_FOUND "$scratch/error"; then return; fi
  cat "$scratch/error" >&2
  return 1
}

# Sets `kind` (tpu-vm or queued-resources), `state` (Google's word) and `phase`, which is one of
# ready, pending, preempted, halted (by a person), absent and unknown.
look_at_slice() {
  local request initiator=''
  kind=tpu-vm state=UNKNOWN phase=unknown
  request=$(describe queued-resources 'tpu.nodeSpec[0].nodeId,state.state,state.stateInitiator') ||
    return 0
  # A request with this name that is for some other node is none of our business.
  if [[ $(cut -f1 <<<"$request") == "$name" ]]; then
    kind=queued-resources
    state=$(cut -f2 <<<"$request")
    initiator=$(cut -f3 <<<"$request")
  fi
  if [[ $kind == tpu-vm || $state == ACTIVE ]]; then
    state=$(describe tpu-vm state) || state=UNKNOWN
  fi

  case $kind:$state in
    *:UNKNOWN) phase=unknown ;;
    *:READY) phase=ready ;;
    tpu-vm:) phase=absent state=ABSENT ;;
    queued-resources:) phase=pending state=ACTIVE ;; # The request lags behind its node.
    *:STOPPED) phase=halted ;;
    *:SUSPENDED) if [[ $initiator == USER ]]; then phase=halted; else phase=preempted; fi ;;
    *:PREEMPTED | *:TERMINATED | *:FAILED) phase=preempted ;;
    *) phase=pending ;;
  esac
}

# Looks until the slice is neither pending nor unknown.
wait_for_slice() {
  local reported=''
  look_at_slice
  while [[ $phase == pending || $phase == unknown ]]; do
    [[ $state == "$reported" ]] || say "$name is $state. Waiting."
    reported=$state
    sleep "$POLL_SECONDS"
    look_at_slice
  done
}

# The first look of a command. No answer here is most likely a login to renew, so don't wait.
find_slice() {
  look_at_slice
  [[ $phase != unknown ]] || fail "gcloud could not describe $name."
}

require_ready() {
  case $phase in
    ready) ;;
    absent) refuse "There is no slice '$name' in $zone of $project." ;;
    pending) refuse "$name is not ready yet: it is $state." ;;
    *) fail "$name is $state. Delete it and create it again." ;;
  esac
}

default_runtime() {
  case $1 in
    v4-*) echo tpu-ubuntu2204-base ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v6e-*) echo v2-alpha-tpuv6e ;;
    *) refuse "Unknown type '$1'. Use v4-N, v5litepod-N, v5p-N or v6e-N, or give --runtime." ;;
  esac
}

save_recipe() {
  mkdir -p "$(dirname "$recipe")"
  printf '%s\0' "$@" >"$recipe"
}

create_from_recipe() {
  local word words=()
  while IFS= read -r -d '' word; do words+=("$word"); done <"$recipe"
  tpus "${words[@]}"
}

# delete_slice KIND
delete_slice() {
  if [[ $1 == queued-resources ]]; then
    tpus queued-resources delete "$name" --force --quiet
  else
    tpus tpu-vm delete "$name" --quiet
  fi
}

# Deletes a preempted slice and asks for the same again, for as long as the zone has no room.
replace_slice() {
  while [[ $phase == preempted || $phase == absent ]]; do
    [[ -e $recipe ]] || fail "$name is $state. It is replaced only if" \
      "\`tpu.sh create\` on this machine asked for it, and \`tpu.sh delete\` has not."
    if [[ $phase == preempted ]]; then
      say "$name is $state. Deleting it to create it again."
      delete_slice "$kind" || sleep "$POLL_SECONDS"
    else
      create_from_recipe || say "Could not create $name. Trying again."
      sleep "$POLL_SECONDS"
    fi
    wait_for_slice
  done
}

# on_workers WORKER COMMAND. Without the keep-alive, ssh would wait for ever on a preempted host.
on_workers() {
  tpus tpu-vm ssh "$name" "--worker=$1" "--command=$2" \
    --ssh-flag=-oConnectTimeout=30 --ssh-flag=-oServerAliveInterval=30
}

# copy_to_workers FOLDER FILE...
copy_to_workers() {
  tpus tpu-vm scp "${@:2}" "$name:$1" --worker=all \
    --scp-flag=-oConnectTimeout=30 --scp-flag=-oServerAliveInterval=30
}
