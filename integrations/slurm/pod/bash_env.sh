# Every bash reads this, and a login shell does so after the profile, which may have set PATH anew.
[[ :$PATH: == *:${BASH_SOURCE[0]%/*}:* ]] || PATH=${BASH_SOURCE[0]%/*}:$PATH
[[ ! -r ${SLURM_AGENT_BASH_ENV-} ]] || . "$SLURM_AGENT_BASH_ENV"
