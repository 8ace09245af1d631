# A pretend scheduler, so that the flow runs anywhere. A job moves on each time it is looked at.
set -eu
case $1 in
submit)
    mkdir -p jobs
    id=1001
    until mkdir "jobs/$id" 2>/dev/null; do
        test -e "jobs/$id"
        id=$((id + 1))
    done
    echo "Submitted batch job $id"
    ;;
status)
    echo polled >> "jobs/$2/polls"
    case $(($(wc -l < "jobs/$2/polls"))) in
    1) echo "JobId=$2 JobState=PENDING Reason=Resources" ;;
    2) echo "JobId=$2 JobState=RUNNING" ;;
    *) echo "JobId=$2 JobState=COMPLETED ExitCode=0:0" ;;
    esac
    ;;
esac
