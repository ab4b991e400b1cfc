# What the real sbatch made of each script: Debian's Slurm 22.05.8 on loopback, idle, with four slurmd nodes n[1-4] of
# 32 CPUs, 2,200,000 MiB and 8 fake a100 GPUs each; cons_tres with CR_CPU_Memory; partitions main (default), gpu, debug.
#
# A case is job.sh: either a whole `script`, or a `header` between #!/bin/bash and a command that saved what it saw.
# `refused` is sbatch's first message. `gave` holds what differs from `usual`, the outcome with no options:
#   Capitalised  from scontrol -d show job; Mem is the fullest node's MiB, and GpuType the type in TresPer*;
#                default paths are left out, and so is no time limit (shown as UNLIMITED or as 365 days)
#   SLURM_*      the script's variables, less those of ids, hosts, users and the cluster's default memory; the job's
#                name and partition, JOB_NUM_NODES and NPROCS always equalled their twins and are not repeated
#   srun         the tasks that a bare srun started on each node
#   elements     the array indexes that ran
#   exported     which of FOO, BAR and BAZ the script saw
# Only `departure` and `here` were not recorded: they say why Moorage differs, and what it gives instead.

usual: {JobName: job.sh, Partition: main, Requeue: 1, srun: [1], SLURM_CPUS_ON_NODE: 1, SLURM_JOB_CPUS_PER_NODE: 1,
        SLURM_NNODES: 1, SLURM_TASKS_PER_NODE: 1}

departures:
  balanced: >-
    Slurm fills the first node, so its split depends on the size of the nodes. Ours is even.
  fewest-nodes: >-
    Given a range, Slurm takes as many nodes as are free. We take the fewest that will do.
  room-for-tasks: >-
    With --ntasks, --ntasks-per-node is only a maximum. 22.05 holds CPUs for that maximum on each node and reports
    it as the tasks. Current Slurm reports the tasks that srun starts, and so do we; the CPUs follow them.
  whole-node: >-
    The size of a node comes from the cluster, after the options have been read.
  current-slurm: >-
    Slurm's source at 26.11 differs from 22.05 here, and we follow it.
  lenient: >-
    The meaning is plain, and kjob or Slurm itself writes it so elsewhere.
  strict: >-
    Slurm drops the faulty part in silence, and would run the whole array at once.
  unsupported: >-
    Moorage cannot honour this, and the results would change without it.
  pbs: >-
    Directives of other schedulers give a note and are not read.
  environment: >-
    By default only the variables that the script names are copied.
  no-step: >-
    In 22.05 a bare srun started nothing in this job.
  spare-gpus: >-
    A node may have more GPUs than its tasks use.

cases:
  - name: no options
    gave: {}

  - name: long options with equals
    header: |
      #SBATCH --job-name=train
      #SBATCH --partition=gpu
      #SBATCH --time=90
      #SBATCH --ntasks=2
      #SBATCH --cpus-per-task=3
    gave: {JobName: train, Partition: gpu, TimeLimit: "01:30:00", srun: [2], SLURM_CPUS_ON_NODE: 6,
           SLURM_CPUS_PER_TASK: 3, SLURM_JOB_CPUS_PER_NODE: 6, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: long options with spaces
    header: |
      #SBATCH --job-name train
      #SBATCH --partition gpu
      #SBATCH --time 10
      #SBATCH --mem 2G
    gave: {JobName: train, Partition: gpu, TimeLimit: "00:10:00", Mem: 2048, SLURM_MEM_PER_NODE: 2048}

  - name: short options with spaces
    header: |
      #SBATCH -J train
      #SBATCH -p debug
      #SBATCH -t 5
      #SBATCH -N 2
      #SBATCH -n 4
      #SBATCH -c 2
    gave: {JobName: train, Partition: debug, TimeLimit: "00:05:00", srun: [2, 2], SLURM_CPUS_ON_NODE: 6,
           SLURM_CPUS_PER_TASK: 2, SLURM_JOB_CPUS_PER_NODE: "6,2", SLURM_NNODES: 2, SLURM_NTASKS: 4,
           SLURM_TASKS_PER_NODE: "3,1"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: "4(x2)", SLURM_TASKS_PER_NODE: "2(x2)"}

  - name: short options joined
    header: |
      #SBATCH -Jtrain
      #SBATCH -pdebug
      #SBATCH -t5
      #SBATCH -N2
      #SBATCH -n4
      #SBATCH -c2
    gave: {JobName: train, Partition: debug, TimeLimit: "00:05:00", srun: [2, 2], SLURM_CPUS_ON_NODE: 6,
           SLURM_CPUS_PER_TASK: 2, SLURM_JOB_CPUS_PER_NODE: "6,2", SLURM_NNODES: 2, SLURM_NTASKS: 4,
           SLURM_TASKS_PER_NODE: "3,1"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: "4(x2)", SLURM_TASKS_PER_NODE: "2(x2)"}

  - name: a short option keeps its equals sign
    header: |
      #SBATCH -J=train
    gave: {JobName: "=train"}

  - name: clustered flags
    header: |
      #SBATCH -QOn3
    gave: {srun: [3], SLURM_NTASKS: 3, SLURM_OVERCOMMIT: 1, SLURM_TASKS_PER_NODE: 3}

  - name: several on a line
    header: |
      #SBATCH -N 2 --ntasks-per-node=3 -J many --time 1:00:00
    gave: {JobName: many, TimeLimit: "01:00:00", srun: [3, 3], SLURM_CPUS_ON_NODE: 3,
           SLURM_JOB_CPUS_PER_NODE: "3(x2)", SLURM_NNODES: 2, SLURM_NTASKS: 6, SLURM_NTASKS_PER_NODE: 3,
           SLURM_TASKS_PER_NODE: "3(x2)"}

  - name: abbreviations
    header: |
      #SBATCH --job=short --part gpu --cpus-per-t=2
    gave: {JobName: short, Partition: gpu, SLURM_CPUS_ON_NODE: 2, SLURM_CPUS_PER_TASK: 2, SLURM_JOB_CPUS_PER_NODE: 2}

  - name: an ambiguous abbreviation
    header: |
      #SBATCH --cpus=2
    refused: "option '--cpus=2' is ambiguous; possibilities: '--cpus-per-gpu' '--cpus-per-task'"

  - name: an exact name beats a longer one
    header: |
      #SBATCH --time=3 --mem=10 --gpus=1
    gave: {TimeLimit: "00:03:00", Mem: 10, SLURM_GPUS: 1, SLURM_GPUS_ON_NODE: 1, SLURM_MEM_PER_NODE: 10}

  - name: double quotes
    header: |
      #SBATCH --job-name="two words"
    gave: {JobName: two words}

  - name: single quotes around double ones
    header: |
      #SBATCH -J 'say "hi" # twice'
    gave: {JobName: "say \"hi\" # twice"}

  - name: quotes inside a word
    header: |
      #SBATCH -J a"b c"d'e'
    gave: {JobName: ab cde}

  - name: escapes
    header: |
      #SBATCH -J a\#b\"c\\d
    gave: {JobName: "a#b\"c\\d"}

  - name: an escaped space
    header: |
      #SBATCH -J a\ b
    refused: "Invalid directive found in batch script: b"
    departure: current-slurm
    here: {JobName: a b}

  - name: a backslash inside single quotes
    header: |
      #SBATCH -J 'a\'b'
    gave: {JobName: "a'b"}

  - name: an unmatched quote
    header: |
      #SBATCH -J "open
    refused: "job.sh: line 2: Unmatched `\"` in [ \"open]"

  - name: trailing comments
    header: |
      #SBATCH -n 2 # --mem=1G
      #SBATCH -J a#b -t 5
      #SBATCH # -c 4
    gave: {JobName: "a", srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2,
           SLURM_TASKS_PER_NODE: 2}

  - name: an apostrophe in a comment
    header: |
      #SBATCH -n 2 # it's two
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: empty quotes end the line
    header: |
      #SBATCH -n 2 "" -t 5
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: an empty value after equals
    header: |
      #SBATCH --job-name=named --comment=""
      #SBATCH -t 5
    gave: {JobName: named, TimeLimit: "00:05:00"}

  - name: variables are not expanded
    header: |
      #SBATCH -J $USER-$(date)
      #SBATCH -o ~x-$HOME.out
    gave: {JobName: "$USER-$(date)", StdOut: "~x-$HOME.out"}

  - name: tabs
    header: "#SBATCH\t-n\t2\t\t-J\ttabs\t\n"
    gave: {JobName: tabs, srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2,
           SLURM_TASKS_PER_NODE: 2}

  - name: no space after the word
    header: |
      #SBATCH-n2
      #SBATCH--time=4
    gave: {TimeLimit: "00:04:00", srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2,
           SLURM_TASKS_PER_NODE: 2}

  - name: a value on the next line
    header: |
      #SBATCH -J
      #SBATCH next
    gave: {JobName: next}

  - name: an empty directive
    header: |
      #SBATCH
      #SBATCH -n2
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: comments and blank lines between
    header: "\n# a comment\n#SBATCH -n2\n  \t\n   # indented\n#SBATCH -t 7\n"
    gave: {TimeLimit: "00:07:00", srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2,
           SLURM_TASKS_PER_NODE: 2}

  - name: directives end at the first command
    header: |
      #SBATCH -n2
      set -e
      #SBATCH -t 7
      #SBATCH --nonsense
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: disabled directives
    header: "  #SBATCH -n2\n##SBATCH -c2\n# SBATCH -t 3\n#sbatch -N2\n#SBATCH -J on\n"
    gave: {JobName: "on"}

  - name: the old word SLURM
    header: |
      #SLURM -n2
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: the last one wins
    header: |
      #SBATCH -n 2 -t 5
      #SBATCH -n 3
      #SBATCH --time=6
    gave: {TimeLimit: "00:06:00", srun: [3], SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: 3, SLURM_NTASKS: 3,
           SLURM_TASKS_PER_NODE: 3}

  - name: a stray word
    header: |
      #SBATCH -n 2 tasks
    refused: "Invalid directive found in batch script: tasks"

  - name: spaces around equals
    header: |
      #SBATCH --ntasks = 2
    refused: "Invalid numeric value \"=\" for --ntasks."

  - name: a colon after the word
    header: |
      #SBATCH: -n2
    refused: "job.sh: line 2: Unexpected `:` in [: -n2]"

  - name: an unknown option
    header: |
      #SBATCH --ntask-per-node=2
    refused: "unrecognized option '--ntask-per-node=2'"

  - name: an unknown letter
    header: |
      #SBATCH -Z
    refused: "invalid option -- 'Z'"

  - name: a missing value
    header: |
      #SBATCH --time
    refused: "option '--time' requires an argument"

  - name: a value for a flag
    header: |
      #SBATCH --overcommit=yes
    refused: "option '--overcommit' doesn't allow an argument"

  - name: a non-ASCII name
    header: |
      #SBATCH -J обучение-模型
    gave: {JobName: "обучение-模型"}

  - name: an en dash
    header: |
      #SBATCH –-ntasks=2
    refused: "Invalid directive found in batch script: –-ntasks=2"

  - name: a no-break space
    header: "#SBATCH -n\u00a02\n"
    refused: "Invalid numeric value \"\u00a02\" for --ntasks."

  - name: no final newline
    script: "#!/bin/bash\n#SBATCH -n2\n\"$SLURM_SUBMIT_DIR/report\""
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: CRLF
    script: "#!/bin/bash\r\n#SBATCH -n2\r\ntrue\r\n"
    refused: "Batch script contains DOS line breaks (\\r\\n)"

  - name: a byte order mark
    script: "\ufeff#!/bin/bash\ntrue\n"
    refused: This does not look like a batch script.  The first

  - name: a NUL
    script: "#!/bin/bash\ntrue\u0000\n"
    refused: The Slurm controller does not allow scripts that

  - name: an empty script
    script: ""
    refused: "Batch script is empty!"

  - name: only white space
    script: " \n\n"
    refused: "Batch script contains only whitespace!"

  - name: no interpreter line
    script: "#SBATCH -n2\ntrue\n"
    refused: This does not look like a batch script.  The first
    departure: lenient
    here: {SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_TASKS_PER_NODE: 2, srun: [2], SLURM_NTASKS: 2}

  - name: a PBS directive
    header: |
      #PBS -N frompbs
    gave: {JobName: frompbs}
    departure: pbs
    here: {JobName: job.sh}

  - name: a heterogeneous job
    header: |
      #SBATCH -n1
      #SBATCH hetjob
      #SBATCH -n1
    gave: {SLURM_HET_SIZE: 2, SLURM_JOB_CPUS_PER_NODE_HET_GROUP_0: 1, SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1: 1,
           SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0: 1, SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_1: 1,
           SLURM_JOB_ID_HET_GROUP_0: 235, SLURM_JOB_ID_HET_GROUP_1: 236, SLURM_JOB_ID_PACK_GROUP_0: 235,
           SLURM_JOB_ID_PACK_GROUP_1: 236, SLURM_JOB_NAME_HET_GROUP_0: job.sh, SLURM_JOB_NAME_HET_GROUP_1: job.sh,
           SLURM_JOB_NAME_PACK_GROUP_0: job.sh, SLURM_JOB_NAME_PACK_GROUP_1: job.sh,
           SLURM_JOB_NODELIST_HET_GROUP_0: n1, SLURM_JOB_NODELIST_HET_GROUP_1: n2,
           SLURM_JOB_NODELIST_PACK_GROUP_0: n1, SLURM_JOB_NODELIST_PACK_GROUP_1: n2,
           SLURM_JOB_NUM_NODES_HET_GROUP_0: 1, SLURM_JOB_NUM_NODES_HET_GROUP_1: 1,
           SLURM_JOB_NUM_NODES_PACK_GROUP_0: 1, SLURM_JOB_NUM_NODES_PACK_GROUP_1: 1,
           SLURM_JOB_PARTITION_HET_GROUP_0: main, SLURM_JOB_PARTITION_HET_GROUP_1: main,
           SLURM_JOB_PARTITION_PACK_GROUP_0: main, SLURM_JOB_PARTITION_PACK_GROUP_1: main,
           SLURM_MEM_PER_CPU_HET_GROUP_0: 7, SLURM_MEM_PER_CPU_HET_GROUP_1: 7, SLURM_MEM_PER_CPU_PACK_GROUP_0: 7,
           SLURM_MEM_PER_CPU_PACK_GROUP_1: 7, SLURM_NPROCS_HET_GROUP_0: 1, SLURM_NPROCS_HET_GROUP_1: 1,
           SLURM_NPROCS_PACK_GROUP_0: 1, SLURM_NPROCS_PACK_GROUP_1: 1, SLURM_NTASKS: 1, SLURM_NTASKS_HET_GROUP_0: 1,
           SLURM_NTASKS_HET_GROUP_1: 1, SLURM_NTASKS_PACK_GROUP_0: 1, SLURM_NTASKS_PACK_GROUP_1: 1,
           SLURM_PACK_SIZE: 2, SLURM_TASKS_PER_NODE_HET_GROUP_0: 1, SLURM_TASKS_PER_NODE_HET_GROUP_1: 1,
           SLURM_TASKS_PER_NODE_PACK_GROUP_0: 1, SLURM_TASKS_PER_NODE_PACK_GROUP_1: 1}
    departure: unsupported
    here: {refused: heterogeneous}

  - name: the environment over the script
    header: |
      #SBATCH -J script -t 5 -p debug
    environment: {SBATCH_JOB_NAME: environment, SBATCH_TIMELIMIT: "5:30"}
    gave: {JobName: environment, Partition: debug, TimeLimit: "00:06:00"}

  - name: the command line over both
    header: |
      #SBATCH -J script -t 5
    command_line: "-t 90 -p gpu"
    environment: {SBATCH_TIMELIMIT: "7", SBATCH_PARTITION: debug}
    gave: {JobName: script, Partition: gpu, TimeLimit: "01:30:00"}

  - name: variables for an array and GPUs
    environment: {SBATCH_ARRAY_INX: "1-3", SBATCH_GRES: "gpu:2", SBATCH_ACCOUNT: lab}
    gave: {elements: [1, 2, 3], SLURM_ARRAY_TASK_COUNT: 3, SLURM_ARRAY_TASK_MAX: 3, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1, SLURM_GPUS_ON_NODE: 2, SLURM_JOB_ACCOUNT: lab}

  - name: a flag set by a variable
    environment: {SBATCH_NO_REQUEUE: ""}
    gave: {Requeue: 0}

  - name: a flag cleared by a variable
    header: |
      #SBATCH --overcommit
    environment: {SBATCH_OVERCOMMIT: "0"}
    gave: {}

  - name: a bad variable
    environment: {SBATCH_TIMELIMIT: soon}
    refused: Invalid --time specification

  - name: a bad directive that is overridden
    header: |
      #SBATCH -n many
    command_line: "-n 2"
    refused: "Invalid numeric value \"many\" for --ntasks."

  - name: wrap
    command_line: "-n2 --wrap '\"$SLURM_SUBMIT_DIR/report\"'"
    gave: {JobName: wrap, srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2,
           SLURM_TASKS_PER_NODE: 2}

  - name: "time 1:30"
    header: |
      #SBATCH --time=1:30
    gave: {TimeLimit: "00:02:00"}

  - name: "time 0:01"
    header: |
      #SBATCH --time=0:01
    gave: {TimeLimit: "00:01:00"}

  - name: "time 2:03:04"
    header: |
      #SBATCH --time=2:03:04
    gave: {TimeLimit: "02:04:00"}

  - name: time 1-2
    header: |
      #SBATCH --time=1-2
    gave: {TimeLimit: "1-02:00:00"}

  - name: "time 1-2:30"
    header: |
      #SBATCH --time=1-2:30
    gave: {TimeLimit: "1-02:30:00"}

  - name: "time 1-2:3:4"
    header: |
      #SBATCH --time=1-2:3:4
    gave: {TimeLimit: "1-02:04:00"}

  - name: "time 100:99:99"
    header: |
      #SBATCH --time=100:99:99
    gave: {TimeLimit: "4-05:41:00"}

  - name: time 0
    header: |
      #SBATCH --time=0
    gave: {}

  - name: "time 0-0:0"
    header: |
      #SBATCH --time=0-0:0
    gave: {}

  - name: time UNLIMITED
    header: |
      #SBATCH --time=UNLIMITED
    gave: {}

  - name: time infinite
    header: |
      #SBATCH --time=infinite
    gave: {}

  - name: time -1
    header: |
      #SBATCH --time=-1
    gave: {}

  - name: time 1h
    header: |
      #SBATCH --time=1h
    refused: Invalid --time specification

  - name: "time 1:2:3:4"
    header: |
      #SBATCH --time=1:2:3:4
    refused: Invalid --time specification

  - name: time 1.5
    header: |
      #SBATCH --time=1.5
    refused: Invalid --time specification

  - name: "time 2-"
    header: |
      #SBATCH --time=2-
    gave: {TimeLimit: "2-00:00:00"}

  - name: memory 100
    header: |
      #SBATCH --mem=100
    gave: {Mem: 100, SLURM_MEM_PER_NODE: 100}

  - name: memory 1500K
    header: |
      #SBATCH --mem=1500K
    gave: {Mem: 2, SLURM_MEM_PER_NODE: 2}

  - name: memory 3g
    header: |
      #SBATCH --mem=3g
    gave: {Mem: 3072, SLURM_MEM_PER_NODE: 3072}

  - name: memory 4GB
    header: |
      #SBATCH --mem=4GB
    gave: {Mem: 4096, SLURM_MEM_PER_NODE: 4096}

  - name: memory 1T
    header: |
      #SBATCH --mem=1T
    gave: {Mem: 1048576, SLURM_MEM_PER_NODE: 1048576}

  - name: memory 0
    header: |
      #SBATCH --mem=0
    gave: {Mem: 2200000}
    departure: whole-node
    here: {Mem: null}

  - name: memory 1.5G
    header: |
      #SBATCH --mem=1.5G
    refused: Invalid --mem specification

  - name: memory 4Gi
    header: |
      #SBATCH --mem=4Gi
    refused: Invalid --mem specification
    departure: lenient
    here: {Mem: 4096, SLURM_MEM_PER_NODE: 4096}

  - name: memory -1
    header: |
      #SBATCH --mem=-1
    refused: Invalid --mem specification

  - name: memory for each CPU
    header: |
      #SBATCH -n2 -c3 --mem-per-cpu=1G
    gave: {Mem: 6144, srun: [2], SLURM_CPUS_ON_NODE: 6, SLURM_CPUS_PER_TASK: 3, SLURM_JOB_CPUS_PER_NODE: 6,
           SLURM_MEM_PER_CPU: 1024, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: memory for each CPU alone
    header: |
      #SBATCH --mem-per-cpu=500
    gave: {Mem: 500, SLURM_MEM_PER_CPU: 500}

  - name: memory for each GPU
    header: |
      #SBATCH --gres=gpu:2 --mem-per-gpu=8G
    gave: {Mem: 16384, SLURM_GPUS_ON_NODE: 2, SLURM_MEM_PER_GPU: 8192}

  - name: memory for each GPU with no GPU
    header: |
      #SBATCH --mem-per-gpu=8G
    refused: "Requested mem_per_tres=gres:gpu:8192 but did not request any GPU."

  - name: two memory options in the script
    header: |
      #SBATCH --mem=1G
      #SBATCH --mem-per-cpu=1G
    refused: "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive."

  - name: two memory options in script and command line
    header: |
      #SBATCH --mem=1G
    command_line: "--mem-per-cpu=100"
    refused: "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive."

  - name: a memory directive beats another memory variable
    header: |
      #SBATCH --mem=1G
    environment: {SBATCH_MEM_PER_CPU: "100"}
    gave: {Mem: 1024, SLURM_MEM_PER_NODE: 1024}

  - name: a memory variable beats the same directive
    header: |
      #SBATCH --mem=1G
    environment: {SBATCH_MEM_PER_NODE: "100"}
    gave: {Mem: 100, SLURM_MEM_PER_NODE: 100}

  - name: two memory variables
    environment: {SBATCH_MEM_PER_NODE: "100", SBATCH_MEM_PER_CPU: "100"}
    refused: "SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive."

  - name: "-N4"
    header: |
      #SBATCH -N4
    gave: {srun: [1, 1, 1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x4)", SLURM_NNODES: 4, SLURM_TASKS_PER_NODE: "1(x4)"}

  - name: "-n5"
    header: |
      #SBATCH -n5
    gave: {srun: [5], SLURM_CPUS_ON_NODE: 5, SLURM_JOB_CPUS_PER_NODE: 5, SLURM_NTASKS: 5, SLURM_TASKS_PER_NODE: 5}

  - name: "-N2 -n6"
    header: |
      #SBATCH -N2 -n6
    gave: {srun: [5, 1], SLURM_CPUS_ON_NODE: 5, SLURM_JOB_CPUS_PER_NODE: "5,1", SLURM_NNODES: 2, SLURM_NTASKS: 6,
           SLURM_TASKS_PER_NODE: "5,1"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "3(x2)", SLURM_TASKS_PER_NODE: "3(x2)", srun: [3, 3]}

  - name: "-N2 -n3"
    header: |
      #SBATCH -N2 -n3
    gave: {srun: [2, 1], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2,1", SLURM_NNODES: 2, SLURM_NTASKS: 3,
           SLURM_TASKS_PER_NODE: "2,1"}

  - name: "-N3 -n8"
    header: |
      #SBATCH -N3 -n8
    gave: {srun: [6, 1, 1], SLURM_CPUS_ON_NODE: 6, SLURM_JOB_CPUS_PER_NODE: "6,1(x2)", SLURM_NNODES: 3,
           SLURM_NTASKS: 8, SLURM_TASKS_PER_NODE: "6,1(x2)"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "3(x2),2", SLURM_TASKS_PER_NODE: "3(x2),2", srun: [3, 3, 2]}

  - name: "-N4 -n6 -c2"
    header: |
      #SBATCH -N4 -n6 -c2
    gave: {srun: [2, 2, 1, 1], SLURM_CPUS_ON_NODE: 6, SLURM_CPUS_PER_TASK: 2, SLURM_JOB_CPUS_PER_NODE: "6,2(x3)",
           SLURM_NNODES: 4, SLURM_NTASKS: 6, SLURM_TASKS_PER_NODE: "3,1(x3)"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: "4(x2),2(x2)", SLURM_TASKS_PER_NODE: "2(x2),1(x2)"}

  - name: "-N4 -n2"
    header: |
      #SBATCH -N4 -n2
    gave: {srun: [1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2, SLURM_NTASKS: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--ntasks-per-node=3"
    header: |
      #SBATCH --ntasks-per-node=3
    gave: {srun: [3], SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: 3, SLURM_NTASKS: 3, SLURM_NTASKS_PER_NODE: 3,
           SLURM_TASKS_PER_NODE: 3}

  - name: "--tasks-per-node=2 -N3"
    header: |
      #SBATCH --tasks-per-node=2 -N3
    gave: {srun: [2, 2, 2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x3)", SLURM_NNODES: 3, SLURM_NTASKS: 6,
           SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: "2(x3)"}

  - name: "-n6 --ntasks-per-node=2"
    header: |
      #SBATCH -n6 --ntasks-per-node=2
    gave: {srun: [2, 2, 2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x3)", SLURM_NNODES: 3, SLURM_NTASKS: 6,
           SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: "2(x3)"}

  - name: "-n7 --ntasks-per-node=3"
    header: |
      #SBATCH -n7 --ntasks-per-node=3
    gave: {srun: [3, 2, 2], SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "3(x3)", SLURM_NNODES: 3, SLURM_NTASKS: 7,
           SLURM_NTASKS_PER_NODE: 3, SLURM_TASKS_PER_NODE: "3(x3)"}
    departure: room-for-tasks
    here: {SLURM_JOB_CPUS_PER_NODE: "3,2(x2)", SLURM_TASKS_PER_NODE: "3,2(x2)"}

  - name: "-n2 --ntasks-per-node=4"
    header: |
      #SBATCH -n2 --ntasks-per-node=4
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: 4, SLURM_NTASKS: 2, SLURM_NTASKS_PER_NODE: 4,
           SLURM_TASKS_PER_NODE: 4}
    departure: room-for-tasks
    here: {SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_TASKS_PER_NODE: 2}

  - name: "-N2 -n5 --ntasks-per-node=4"
    header: |
      #SBATCH -N2 -n5 --ntasks-per-node=4
    gave: {srun: [3, 2], SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: "4(x2)", SLURM_NNODES: 2, SLURM_NTASKS: 5,
           SLURM_NTASKS_PER_NODE: 4, SLURM_TASKS_PER_NODE: "4(x2)"}
    departure: room-for-tasks
    here: {SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "3,2", SLURM_TASKS_PER_NODE: "3,2"}

  - name: "-N3 -n4 --ntasks-per-node=4"
    header: |
      #SBATCH -N3 -n4 --ntasks-per-node=4
    gave: {srun: [2, 1, 1], SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: "4(x3)", SLURM_NNODES: 3, SLURM_NTASKS: 4,
           SLURM_NTASKS_PER_NODE: 4, SLURM_TASKS_PER_NODE: "4(x3)"}
    departure: room-for-tasks
    here: {SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2,1(x2)", SLURM_TASKS_PER_NODE: "2,1(x2)"}

  - name: "-N4 -n4 --ntasks-per-node=2"
    header: |
      #SBATCH -N4 -n4 --ntasks-per-node=2
    gave: {srun: [1, 1, 1, 1], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x4)", SLURM_NNODES: 4,
           SLURM_NTASKS: 4, SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: "2(x4)"}
    departure: room-for-tasks
    here: {SLURM_CPUS_ON_NODE: 1, SLURM_JOB_CPUS_PER_NODE: "1(x4)", SLURM_TASKS_PER_NODE: "1(x4)"}

  - name: "-N2 -n9 --ntasks-per-node=4"
    header: |
      #SBATCH -N2 -n9 --ntasks-per-node=4
    refused: Requested node configuration is not available

  - name: "-N2-4"
    header: |
      #SBATCH -N2-4
    gave: {srun: [1, 1, 1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x4)", SLURM_NNODES: 4, SLURM_TASKS_PER_NODE: "1(x4)"}
    departure: fewest-nodes
    here: {SLURM_NNODES: 2, SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_TASKS_PER_NODE: "1(x2)", srun: [1, 1]}

  - name: "-N2-4 -n3"
    header: |
      #SBATCH -N2-4 -n3
    gave: {srun: [1, 1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x3)", SLURM_NNODES: 3, SLURM_NTASKS: 3,
           SLURM_TASKS_PER_NODE: "1(x3)"}
    departure: fewest-nodes
    here: {SLURM_NNODES: 2, SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2,1", SLURM_TASKS_PER_NODE: "2,1",
           srun: [2, 1]}

  - name: "-N2-4 --ntasks-per-node=2"
    header: |
      #SBATCH -N2-4 --ntasks-per-node=2
    gave: {srun: [2, 2, 2, 2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x4)", SLURM_NNODES: 4,
           SLURM_NTASKS: 8, SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: "2(x4)"}
    departure: fewest-nodes
    here: {SLURM_NNODES: 2, SLURM_JOB_CPUS_PER_NODE: "2(x2)", SLURM_TASKS_PER_NODE: "2(x2)", srun: [2, 2],
           SLURM_NTASKS: 4}

  - name: "-N1-4 -n6 --ntasks-per-node=2"
    header: |
      #SBATCH -N1-4 -n6 --ntasks-per-node=2
    gave: {srun: [2, 2, 1, 1], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x4)", SLURM_NNODES: 4,
           SLURM_NTASKS: 6, SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: "2(x4)"}
    departure: fewest-nodes
    here: {SLURM_NNODES: 3, SLURM_JOB_CPUS_PER_NODE: "2(x3)", SLURM_TASKS_PER_NODE: "2(x3)", srun: [2, 2, 2]}

  - name: "-N2-4 --use-min-nodes"
    header: |
      #SBATCH -N2-4 --use-min-nodes
    gave: {srun: [1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2, SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "-N4-2"
    header: |
      #SBATCH -N4-2
    refused: Maximum node count 2 is less than minimum node count 4

  - name: "-N0"
    header: |
      #SBATCH -N0
    refused: Node count specification invalid

  - name: "-n0"
    header: |
      #SBATCH -n0
    refused: "Invalid numeric value \"0\" for --ntasks."

  - name: "-c0"
    header: |
      #SBATCH -c0
    refused: "Invalid numeric value \"0\" for --cpus-per-task."

  - name: "-n2x"
    header: |
      #SBATCH -n2x
    refused: "Invalid numeric value \"2x\" for --ntasks."

  - name: "-c4"
    header: |
      #SBATCH -c4
    gave: {SLURM_CPUS_ON_NODE: 4, SLURM_CPUS_PER_TASK: 4, SLURM_JOB_CPUS_PER_NODE: 4}

  - name: "-N2 -c4"
    header: |
      #SBATCH -N2 -c4
    gave: {srun: [1, 1], SLURM_CPUS_ON_NODE: 4, SLURM_CPUS_PER_TASK: 4, SLURM_JOB_CPUS_PER_NODE: "4(x2)",
           SLURM_NNODES: 2, SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--mincpus=6 -n2"
    header: |
      #SBATCH --mincpus=6 -n2
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 6, SLURM_JOB_CPUS_PER_NODE: 6, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: "--mincpus=4 --mem-per-cpu=100"
    header: |
      #SBATCH --mincpus=4 --mem-per-cpu=100
    gave: {Mem: 400, SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: 4, SLURM_MEM_PER_CPU: 100,
           SLURM_TASKS_PER_NODE: 4}

  - name: "-n8 -O"
    header: |
      #SBATCH -n8 -O
    gave: {srun: [8], SLURM_NTASKS: 8, SLURM_OVERCOMMIT: 1, SLURM_TASKS_PER_NODE: 8}

  - name: "-N2 -n8 -c2 -O"
    header: |
      #SBATCH -N2 -n8 -c2 -O
    gave: {srun: [4, 4], SLURM_CPUS_ON_NODE: 2, SLURM_CPUS_PER_TASK: 2, SLURM_JOB_CPUS_PER_NODE: "2(x2)",
           SLURM_NNODES: 2, SLURM_NTASKS: 8, SLURM_OVERCOMMIT: 1, SLURM_TASKS_PER_NODE: "4(x2)"}

  - name: "--exclusive"
    header: |
      #SBATCH --exclusive
    gave: {SLURM_CPUS_ON_NODE: 32, SLURM_GPUS_ON_NODE: 8, SLURM_JOB_CPUS_PER_NODE: 32, SLURM_TASKS_PER_NODE: 32}
    departure: whole-node
    here: {SLURM_CPUS_ON_NODE: 1, SLURM_JOB_CPUS_PER_NODE: 1, SLURM_TASKS_PER_NODE: 1, SLURM_GPUS_ON_NODE: null}

  - name: "-N2 -n4 -m block"
    header: |
      #SBATCH -N2 -n4 -m block
    gave: {srun: [3, 1], SLURM_CPUS_ON_NODE: 3, SLURM_DISTRIBUTION: block, SLURM_JOB_CPUS_PER_NODE: "3,1",
           SLURM_NNODES: 2, SLURM_NTASKS: 4, SLURM_TASKS_PER_NODE: "3,1"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x2)", SLURM_TASKS_PER_NODE: "2(x2)", srun: [2, 2]}

  - name: "-N2 -n4 -m cyclic"
    header: |
      #SBATCH -N2 -n4 -m cyclic
    gave: {srun: [3, 1], SLURM_CPUS_ON_NODE: 3, SLURM_DISTRIBUTION: cyclic, SLURM_JOB_CPUS_PER_NODE: "3,1",
           SLURM_NNODES: 2, SLURM_NTASKS: 4, SLURM_TASKS_PER_NODE: "3,1"}
    departure: unsupported
    here: {refused: "--distribution"}

  - name: "-n2 --ntasks-per-core=1 --hint=nomultithread"
    header: |
      #SBATCH -n2 --ntasks-per-core=1 --hint=nomultithread
    gave: {srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_NTASKS_PER_CORE: 1,
           SLURM_TASKS_PER_NODE: 2}

  - name: "-w n[2-3]"
    header: |
      #SBATCH -w n[2-3]
    gave: {ReqNodeList: [n2, n3], srun: [1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "-w n1,n3 -n4"
    header: |
      #SBATCH -w n1,n3 -n4
    gave: {ReqNodeList: [n1, n3], srun: [3, 1], SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "3,1",
           SLURM_NNODES: 2, SLURM_NTASKS: 4, SLURM_TASKS_PER_NODE: "3,1"}
    departure: balanced
    here: {SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "2(x2)", SLURM_TASKS_PER_NODE: "2(x2)", srun: [2, 2]}

  - name: "-N1 -w n[1-2]"
    header: |
      #SBATCH -N1 -w n[1-2]
    refused: "invalid number of nodes (-N 2-1)"
    departure: current-slurm
    here: {ReqNodeList: [n1, n2]}

  - name: "-N3 -w n2"
    header: |
      #SBATCH -N3 -w n2
    gave: {ReqNodeList: [n2], srun: [1, 1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x3)", SLURM_NNODES: 3,
           SLURM_TASKS_PER_NODE: "1(x3)"}

  - name: "-x n[1,3] -N2"
    header: |
      #SBATCH -x n[1,3] -N2
    gave: {ExcNodeList: [n1, n3], srun: [1, 1], SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "-w n1 -x n1"
    header: |
      #SBATCH -w n1 -x n1
    refused: Invalid node name specified

  - name: "-w n[1-"
    header: |
      #SBATCH -w n[1-
    refused: Invalid node name specified

  - name: "--gres=gpu"
    header: |
      #SBATCH --gres=gpu
    gave: {SLURM_GPUS_ON_NODE: 1}

  - name: "--gres=gpu:2 -N2"
    header: |
      #SBATCH --gres=gpu:2 -N2
    gave: {srun: [1, 1], SLURM_GPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--gres=gpu:a100:4"
    header: |
      #SBATCH --gres=gpu:a100:4
    gave: {GpuType: a100, SLURM_GPUS_ON_NODE: 4}

  - name: "--gres=gpu:a100"
    header: |
      #SBATCH --gres=gpu:a100
    gave: {GpuType: a100, SLURM_GPUS_ON_NODE: 1}

  - name: "--gres=gres/gpu:2"
    header: |
      #SBATCH --gres=gres/gpu:2
    refused: "Invalid generic resource (gres) specification"
    departure: lenient
    here: {SLURM_GPUS_ON_NODE: 2}

  - name: "--gres=gpu:0"
    header: |
      #SBATCH --gres=gpu:0
    gave: {}

  - name: "--gres=none"
    header: |
      #SBATCH --gres=none
    gave: {}

  - name: "--gres=gpu:1,gpu:2"
    header: |
      #SBATCH --gres=gpu:1,gpu:2
    gave: {SLURM_GPUS_ON_NODE: 2}

  - name: "--gres=gpu:1 --gres=gpu:3"
    header: |
      #SBATCH --gres=gpu:1 --gres=gpu:3
    gave: {SLURM_GPUS_ON_NODE: 3}

  - name: "--gres=fpga:1"
    header: |
      #SBATCH --gres=fpga:1
    refused: "Invalid generic resource (gres) specification"

  - name: "--gres=gpu:a100:x"
    header: |
      #SBATCH --gres=gpu:a100:x
    refused: "Invalid generic resource (gres) specification"

  - name: "--gpus=3"
    header: |
      #SBATCH --gpus=3
    gave: {SLURM_GPUS: 3, SLURM_GPUS_ON_NODE: 3}

  - name: "-G a100:4 -N2"
    header: |
      #SBATCH -G a100:4 -N2
    gave: {GpuType: a100, srun: [1, 1], SLURM_GPUS: "a100:4", SLURM_GPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "1(x2)",
           SLURM_NNODES: 2, SLURM_TASKS_PER_NODE: "1(x2)"}
    departure: balanced
    here: {SLURM_GPUS_ON_NODE: 2}

  - name: "--gpus=3 -N2"
    header: |
      #SBATCH --gpus=3 -N2
    gave: {srun: [1, 1], SLURM_GPUS: 3, SLURM_GPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--gpus=1 -N2"
    header: |
      #SBATCH --gpus=1 -N2
    refused: "Failed to validate job spec, --gpus < -N"

  - name: "--gpus-per-node=2 -N2"
    header: |
      #SBATCH --gpus-per-node=2 -N2
    gave: {srun: [1, 1], SLURM_GPUS_ON_NODE: 2, SLURM_GPUS_PER_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "1(x2)",
           SLURM_NNODES: 2, SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--gpus-per-node=a100:2 --ntasks-per-node=2"
    header: |
      #SBATCH --gpus-per-node=a100:2 --ntasks-per-node=2
    gave: {GpuType: a100, srun: [2], SLURM_CPUS_ON_NODE: 2, SLURM_GPUS_ON_NODE: 2, SLURM_GPUS_PER_NODE: "a100:2",
           SLURM_JOB_CPUS_PER_NODE: 2, SLURM_NTASKS: 2, SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: 2}

  - name: "--gpus=8 --gpus-per-node=4"
    header: |
      #SBATCH --gpus=8 --gpus-per-node=4
    gave: {srun: [1, 1], SLURM_GPUS: 8, SLURM_GPUS_ON_NODE: 4, SLURM_GPUS_PER_NODE: 4,
           SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2, SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--gpus=5 --gpus-per-node=2"
    header: |
      #SBATCH --gpus=5 --gpus-per-node=2
    refused: "Failed to validate job spec, --gpus is not multiple of --gres=gpu/--gpus-per-node"

  - name: "--gpus=4 --gres=gpu:2"
    header: |
      #SBATCH --gpus=4 --gres=gpu:2
    gave: {srun: [1, 1], SLURM_GPUS: 4, SLURM_GPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--gpus=4 --gpus-per-node=4 -N2"
    header: |
      #SBATCH --gpus=4 --gpus-per-node=4 -N2
    refused: "Failed to validate job spec. Based on --gpu and --gres=gpu/--gpus-per-node required nodes (1) doesn't fall between min_nodes (2) and max_nodes (2) boundaries."

  - name: "--gres=gpu:2 --gpus-per-node=2"
    header: |
      #SBATCH --gres=gpu:2 --gpus-per-node=2
    gave: {SLURM_GPUS_ON_NODE: 2, SLURM_GPUS_PER_NODE: 2}
    departure: current-slurm
    here: {refused: cannot go with --gres}

  - name: "--gpus-per-task=2 -n3"
    header: |
      #SBATCH --gpus-per-task=2 -n3
    gave: {srun: [3], SLURM_CPUS_ON_NODE: 3, SLURM_GPUS_ON_NODE: 6, SLURM_GPUS_PER_TASK: 2,
           SLURM_JOB_CPUS_PER_NODE: 3, SLURM_NTASKS: 3, SLURM_TASKS_PER_NODE: 3}

  - name: "--gpus-per-task=a100:1 -N2 --ntasks-per-node=4"
    header: |
      #SBATCH --gpus-per-task=a100:1 -N2 --ntasks-per-node=4
    gave: {GpuType: a100, srun: [4, 4], SLURM_CPUS_ON_NODE: 4, SLURM_GPUS_ON_NODE: 4, SLURM_GPUS_PER_TASK: "a100:1",
           SLURM_JOB_CPUS_PER_NODE: "4(x2)", SLURM_NNODES: 2, SLURM_NTASKS: 8, SLURM_NTASKS_PER_NODE: 4,
           SLURM_TASKS_PER_NODE: "4(x2)"}

  - name: "--gpus-per-task=1"
    header: |
      #SBATCH --gpus-per-task=1
    refused: "Failed to validate job spec. --gpus-per-task used without either --gpus or -n/--ntasks is not allowed."
    departure: lenient
    here: {SLURM_GPUS_ON_NODE: 1, SLURM_GPUS_PER_TASK: 1, SLURM_NTASKS: 1}

  - name: "--gpus-per-task=1 -N2"
    header: |
      #SBATCH --gpus-per-task=1 -N2
    gave: {srun: [1, 1], SLURM_GPUS_ON_NODE: 1, SLURM_GPUS_PER_TASK: 1, SLURM_JOB_CPUS_PER_NODE: "1(x2)",
           SLURM_NNODES: 2, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "--gpus-per-task=2 --gpus=6"
    header: |
      #SBATCH --gpus-per-task=2 --gpus=6
    gave: {srun: [3], SLURM_CPUS_ON_NODE: 3, SLURM_GPUS: 6, SLURM_GPUS_ON_NODE: 6, SLURM_GPUS_PER_TASK: 2,
           SLURM_JOB_CPUS_PER_NODE: 3, SLURM_NTASKS: 3, SLURM_TASKS_PER_NODE: 3}

  - name: "--gpus-per-task=2 --gpus=6 -n2"
    header: |
      #SBATCH --gpus-per-task=2 --gpus=6 -n2
    refused: "Failed to validate job spec. Based on --gpus and --gpus-per-task number of requested tasks differ from -n/--ntasks."

  - name: "--gpus-per-task=1 --gpus-per-node=4 -n2"
    header: |
      #SBATCH --gpus-per-task=1 --gpus-per-node=4 -n2
    refused: Requested node configuration is not available
    departure: spare-gpus
    here: {SLURM_GPUS_ON_NODE: 4, SLURM_CPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 2, SLURM_TASKS_PER_NODE: 2,
           srun: [2], SLURM_NTASKS: 2, SLURM_GPUS_PER_TASK: 1, SLURM_GPUS_PER_NODE: 4}

  - name: "--gpus-per-task=1 --gres=gpu:4 -N2 --ntasks-per-node=4"
    header: |
      #SBATCH --gpus-per-task=1 --gres=gpu:4 -N2 --ntasks-per-node=4
    gave: {srun: [4, 4], SLURM_CPUS_ON_NODE: 4, SLURM_GPUS_ON_NODE: 4, SLURM_GPUS_PER_TASK: 1,
           SLURM_JOB_CPUS_PER_NODE: "4(x2)", SLURM_NNODES: 2, SLURM_NTASKS: 8, SLURM_NTASKS_PER_NODE: 4,
           SLURM_TASKS_PER_NODE: "4(x2)"}

  - name: "--gpus-per-task=1 --gpus-per-node=2 -n4"
    header: |
      #SBATCH --gpus-per-task=1 --gpus-per-node=2 -n4
    gave: {srun: [2, 2], SLURM_CPUS_ON_NODE: 2, SLURM_GPUS_ON_NODE: 2, SLURM_GPUS_PER_NODE: 2, SLURM_GPUS_PER_TASK: 1,
           SLURM_JOB_CPUS_PER_NODE: "2(x2)", SLURM_NNODES: 2, SLURM_NTASKS: 4, SLURM_TASKS_PER_NODE: "2(x2)"}

  - name: "--gpus-per-task=1 --gpus-per-node=4"
    header: |
      #SBATCH --gpus-per-task=1 --gpus-per-node=4
    refused: "Failed to validate job spec. --gpus-per-task used without either --gpus or -n/--ntasks is not allowed."
    departure: spare-gpus
    here: {SLURM_GPUS_ON_NODE: 4, SLURM_NTASKS: 1, SLURM_GPUS_PER_TASK: 1, SLURM_GPUS_PER_NODE: 4}

  - name: "--gpus=2 --cpus-per-gpu=3"
    header: |
      #SBATCH --gpus=2 --cpus-per-gpu=3
    gave: {SLURM_CPUS_ON_NODE: 6, SLURM_CPUS_PER_GPU: 3, SLURM_GPUS: 2, SLURM_GPUS_ON_NODE: 2,
           SLURM_JOB_CPUS_PER_NODE: 6, SLURM_TASKS_PER_NODE: 6}

  - name: "--gpus=2 --cpus-per-gpu=3 -n2 --mem-per-cpu=100"
    header: |
      #SBATCH --gpus=2 --cpus-per-gpu=3 -n2 --mem-per-cpu=100
    gave: {Mem: 600, srun: [2], SLURM_CPUS_ON_NODE: 6, SLURM_CPUS_PER_GPU: 3, SLURM_GPUS: 2, SLURM_GPUS_ON_NODE: 2,
           SLURM_JOB_CPUS_PER_NODE: 6, SLURM_MEM_PER_CPU: 100, SLURM_NTASKS: 2, SLURM_TASKS_PER_NODE: 2}

  - name: "--gpus=2 --cpus-per-gpu=3 -c2"
    header: |
      #SBATCH --gpus=2 --cpus-per-gpu=3 -c2
    refused: "--cpus-per-gpu is mutually exclusive with --cpus-per-task"

  - name: "--cpus-per-gpu=3"
    header: |
      #SBATCH --cpus-per-gpu=3
    gave: {srun: [], SLURM_CPUS_PER_GPU: 3}
    departure: no-step
    here: {srun: [1]}

  - name: "--gpus=2 --ntasks-per-gpu=2"
    header: |
      #SBATCH --gpus=2 --ntasks-per-gpu=2
    gave: {srun: [4], SLURM_CPUS_ON_NODE: 4, SLURM_GPUS: 2, SLURM_GPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: 4,
           SLURM_NTASKS: 4, SLURM_NTASKS_PER_GPU: 2, SLURM_TASKS_PER_NODE: 4}

  - name: "--gres=gpu:2 --ntasks-per-gpu=2 -N2"
    header: |
      #SBATCH --gres=gpu:2 --ntasks-per-gpu=2 -N2
    gave: {srun: [4, 4], SLURM_CPUS_ON_NODE: 4, SLURM_GPUS_ON_NODE: 2, SLURM_JOB_CPUS_PER_NODE: "4(x2)",
           SLURM_NNODES: 2, SLURM_NTASKS: 8, SLURM_NTASKS_PER_GPU: 2, SLURM_TASKS_PER_NODE: "4(x2)"}

  - name: "-n6 --ntasks-per-gpu=2"
    header: |
      #SBATCH -n6 --ntasks-per-gpu=2
    gave: {srun: [6], SLURM_CPUS_ON_NODE: 6, SLURM_GPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: 6, SLURM_NTASKS: 6,
           SLURM_NTASKS_PER_GPU: 2, SLURM_TASKS_PER_NODE: 6}

  - name: "-n5 --ntasks-per-gpu=2"
    header: |
      #SBATCH -n5 --ntasks-per-gpu=2
    refused: "Failed to validate job spec, -n/--ntasks has to be a multiple of --ntasks-per-gpu."

  - name: "--ntasks-per-gpu=2"
    header: |
      #SBATCH --ntasks-per-gpu=2
    refused: "gres_job_state_validate: --ntasks-per-tres needs either a GRES GPU specification or a node/ntask specification"

  - name: "--gpus=2 --ntasks-per-gpu=2 --ntasks-per-node=4"
    header: |
      #SBATCH --gpus=2 --ntasks-per-gpu=2 --ntasks-per-node=4
    refused: "--ntasks-per-node is mutually exclusive with --ntasks-per-gpu and SLURM_NTASKS_PER_GPU"

  - name: array 0-3
    header: |
      #SBATCH --array=0-3
    gave: {elements: [0, 1, 2, 3], SLURM_ARRAY_TASK_COUNT: 4, SLURM_ARRAY_TASK_MAX: 3, SLURM_ARRAY_TASK_MIN: 0,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array 1,4,5"
    header: |
      #SBATCH --array=1,4,5
    gave: {elements: [1, 4, 5], SLURM_ARRAY_TASK_COUNT: 3, SLURM_ARRAY_TASK_MAX: 5, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array 5,1,5"
    header: |
      #SBATCH --array=5,1,5
    gave: {elements: [1, 5], SLURM_ARRAY_TASK_COUNT: 2, SLURM_ARRAY_TASK_MAX: 5, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array 3-11:4"
    header: |
      #SBATCH --array=3-11:4
    gave: {elements: [3, 7, 11], SLURM_ARRAY_TASK_COUNT: 3, SLURM_ARRAY_TASK_MAX: 11, SLURM_ARRAY_TASK_MIN: 3,
           SLURM_ARRAY_TASK_STEP: 4}

  - name: "array 0,6,16-32:4%2"
    header: |
      #SBATCH --array=0,6,16-32:4%2
    gave: {ArrayTaskThrottle: 2, elements: [0, 6, 16, 20, 24, 28, 32], SLURM_ARRAY_TASK_COUNT: 7,
           SLURM_ARRAY_TASK_MAX: 32, SLURM_ARRAY_TASK_MIN: 0, SLURM_ARRAY_TASK_STEP: 4}

  - name: "array 0-9%3"
    header: |
      #SBATCH --array=0-9%3
    gave: {ArrayTaskThrottle: 3, elements: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], SLURM_ARRAY_TASK_COUNT: 10,
           SLURM_ARRAY_TASK_MAX: 9, SLURM_ARRAY_TASK_MIN: 0, SLURM_ARRAY_TASK_STEP: 1}

  - name: array 7
    header: |
      #SBATCH --array=7
    gave: {elements: [7], SLURM_ARRAY_TASK_COUNT: 1, SLURM_ARRAY_TASK_MAX: 7, SLURM_ARRAY_TASK_MIN: 7,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array 1-4%0"
    header: |
      #SBATCH --array=1-4%0
    gave: {elements: [1, 2, 3, 4], SLURM_ARRAY_TASK_COUNT: 4, SLURM_ARRAY_TASK_MAX: 4, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array [1-3]"
    header: |
      #SBATCH --array=[1-3]
    gave: {elements: [1, 2, 3], SLURM_ARRAY_TASK_COUNT: 3, SLURM_ARRAY_TASK_MAX: 3, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array 1-3,2-5"
    header: |
      #SBATCH --array=1-3,2-5
    gave: {elements: [1, 2, 3, 4, 5], SLURM_ARRAY_TASK_COUNT: 5, SLURM_ARRAY_TASK_MAX: 5, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: "array 1,2,"
    header: |
      #SBATCH --array=1,2,
    gave: {elements: [1, 2], SLURM_ARRAY_TASK_COUNT: 2, SLURM_ARRAY_TASK_MAX: 2, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}

  - name: array 5-1
    header: |
      #SBATCH --array=5-1
    refused: Invalid job array specification

  - name: "array 1-4:0"
    header: |
      #SBATCH --array=1-4:0
    refused: Invalid job array specification

  - name: array a-b
    header: |
      #SBATCH --array=a-b
    refused: Invalid job array specification

  - name: "array 1-4%x"
    header: |
      #SBATCH --array=1-4%x
    gave: {elements: [1, 2, 3, 4], SLURM_ARRAY_TASK_COUNT: 4, SLURM_ARRAY_TASK_MAX: 4, SLURM_ARRAY_TASK_MIN: 1,
           SLURM_ARRAY_TASK_STEP: 1}
    departure: strict
    here: {refused: "--array"}

  - name: an array of jobs on two nodes
    header: |
      #SBATCH -a 1-2 -N2
    gave: {elements: [1, 2], srun: [1, 1], SLURM_ARRAY_TASK_COUNT: 2, SLURM_ARRAY_TASK_MAX: 2,
           SLURM_ARRAY_TASK_MIN: 1, SLURM_ARRAY_TASK_STEP: 1, SLURM_JOB_CPUS_PER_NODE: "1(x2)", SLURM_NNODES: 2,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: files
    header: |
      #SBATCH -o "out put.txt" -e err.txt -i /dev/zero --open-mode=append
    gave: {StdIn: /dev/zero, StdOut: out put.txt, StdErr: err.txt, SLURM_OPEN_MODE: "a"}

  - name: no output
    header: |
      #SBATCH --output=none
    gave: {StdOut: /dev/null}

  - name: a directory
    header: |
      #SBATCH -D /usr --output=/dev/null
    gave: {WorkDir: /usr, StdOut: /dev/null}

  - name: a bad open mode
    header: |
      #SBATCH --open-mode=new
    refused: Invalid --open-mode specification

  - name: no requeue
    header: |
      #SBATCH --requeue --no-requeue
    gave: {Requeue: 0}

  - name: requeue on the command line
    header: |
      #SBATCH --no-requeue
    command_line: "--requeue"
    gave: {}

  - name: "--signal=B:USR1@90"
    header: |
      #SBATCH -t 60 --signal=B:USR1@90
    gave: {TimeLimit: "01:00:00"}

  - name: "--signal=TERM"
    header: |
      #SBATCH -t 60 --signal=TERM
    gave: {TimeLimit: "01:00:00"}

  - name: "--signal=NOPE@5"
    header: |
      #SBATCH -t 60 --signal=NOPE@5
    refused: Invalid --signal specification

  - name: "--signal=10@99999"
    header: |
      #SBATCH -t 60 --signal=10@99999
    refused: Invalid --signal specification

  - name: no export option
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {FOO: "1", BAR: "2"}}
    departure: environment
    here: {exported: null}

  - name: export ALL
    header: |
      #SBATCH --export=ALL
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {FOO: "1", BAR: "2"}}

  - name: export NONE
    header: |
      #SBATCH --export=NONE
    environment: {FOO: "1", BAR: "2"}
    gave: {SLURM_EXPORT_ENV: NONE}

  - name: export FOO
    header: |
      #SBATCH --export=FOO
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {FOO: "1"}, SLURM_EXPORT_ENV: FOO}

  - name: "export ALL,BAZ=3"
    header: |
      #SBATCH --export=ALL,BAZ=3
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {FOO: "1", BAR: "2", BAZ: "3"}, SLURM_EXPORT_ENV: "ALL,BAZ=3"}

  - name: "export FOO,BAZ=a=b"
    header: |
      #SBATCH --export=FOO,BAZ=a=b
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {FOO: "1", BAZ: "a=b"}, SLURM_EXPORT_ENV: "FOO,BAZ=a=b"}

  - name: "export \"BAZ='x,y',BAR\""
    header: |
      #SBATCH --export="BAZ='x,y',BAR"
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {BAR: "2", BAZ: "'x,y'"}, SLURM_EXPORT_ENV: "BAZ='x,y',BAR"}

  - name: "export ALL,FOO=9"
    header: |
      #SBATCH --export=ALL,FOO=9
    environment: {FOO: "1", BAR: "2"}
    gave: {exported: {FOO: "9", BAR: "2"}, SLURM_EXPORT_ENV: "ALL,FOO=9"}

  - name: options with no meaning here
    header: |
      #SBATCH --mail-type=END --mail-user=me --account=lab --comment="a b" --nice -k
    gave: {SLURM_JOB_ACCOUNT: lab}

  - name: a constraint
    header: |
      #SBATCH -C fast
    gave: {}

  - name: a begin time
    header: |
      #SBATCH --begin=now
    gave: {}

  - name: quiet and verbose
    header: |
      #SBATCH -Q -v
    gave: {}

  - name: exclusive and oversubscribe
    header: |
      #SBATCH --exclusive -s
    gave: {}
    departure: current-slurm
    here: {refused: cannot go with --oversubscribe}

  - name: a block distribution
    header: |
      #SBATCH -N2 --ntasks-per-node=2 --distribution=block:cyclic
    gave: {srun: [2, 2], SLURM_CPUS_ON_NODE: 2, SLURM_DISTRIBUTION: "block:cyclic", SLURM_JOB_CPUS_PER_NODE: "2(x2)",
           SLURM_NNODES: 2, SLURM_NTASKS: 4, SLURM_NTASKS_PER_NODE: 2, SLURM_TASKS_PER_NODE: "2(x2)"}

  - name: an empty dependency
    header: |
      #SBATCH --dependency=
    gave: {SLURM_JOB_DEPENDENCY: ""}

  - name: a held job
    header: |
      #SBATCH --hold
    gave: {}  # accepted; cancelled before it started

  - name: quiet and verbose on the command line
    command_line: "-Q -v"
    refused: "don't specify both --verbose (-v) and --quiet (-Q)"

  - name: a list of sizes
    header: |
      #SBATCH -N1,3 -n3 --ntasks-per-node=1
    refused: "\"1,3\" is not a valid node count"
    departure: current-slurm
    here: {SLURM_NNODES: 3, SLURM_JOB_CPUS_PER_NODE: "1(x3)", SLURM_TASKS_PER_NODE: "1(x3)", srun: [1, 1, 1],
           SLURM_NTASKS: 3, SLURM_NTASKS_PER_NODE: 1}

  - name: a typical training job
    header: |
      #SBATCH --job-name=ddp  # shown in squeue
      #SBATCH --nodes=2 --ntasks-per-node=1
      #SBATCH --gres=gpu:a100:8
      #SBATCH --cpus-per-task=16
      #SBATCH --mem=200G
      #SBATCH --time=2-00:00:00
      #SBATCH --mail-type=FAIL
    command_line: "-p gpu"
    gave: {JobName: ddp, Partition: gpu, TimeLimit: "2-00:00:00", Mem: 204800, GpuType: a100, srun: [1, 1],
           SLURM_CPUS_ON_NODE: 16, SLURM_CPUS_PER_TASK: 16, SLURM_GPUS_ON_NODE: 8, SLURM_JOB_CPUS_PER_NODE: "16(x2)",
           SLURM_MEM_PER_NODE: 204800, SLURM_NNODES: 2, SLURM_NTASKS: 2, SLURM_NTASKS_PER_NODE: 1,
           SLURM_TASKS_PER_NODE: "1(x2)"}

  - name: "-N2 --ntasks-per-gpu=2"
    header: |
      #SBATCH -N2 --ntasks-per-gpu=2
    gave: {srun: [2, 2], SLURM_CPUS_ON_NODE: 2, SLURM_GPUS_ON_NODE: 1, SLURM_JOB_CPUS_PER_NODE: "2(x2)",
           SLURM_NNODES: 2, SLURM_NTASKS: 4, SLURM_NTASKS_PER_GPU: 2, SLURM_TASKS_PER_NODE: "2(x2)"}

  - name: "-N3 -n7 --ntasks-per-node=4"
    header: |
      #SBATCH -N3 -n7 --ntasks-per-node=4
    gave: {srun: [3, 2, 2], SLURM_CPUS_ON_NODE: 4, SLURM_JOB_CPUS_PER_NODE: "4(x3)", SLURM_NNODES: 3, SLURM_NTASKS: 7,
           SLURM_NTASKS_PER_NODE: 4, SLURM_TASKS_PER_NODE: "4(x3)"}
    departure: room-for-tasks
    here: {SLURM_CPUS_ON_NODE: 3, SLURM_JOB_CPUS_PER_NODE: "3,2(x2)", SLURM_TASKS_PER_NODE: "3,2(x2)"}

  - name: "--gres=gpu:a100:1,gpu:1"
    header: |
      #SBATCH --gres=gpu:a100:1,gpu:1
    refused: "Invalid GRES specification (with and without type identification)"

  - name: "--gres=gpu:-1"
    header: |
      #SBATCH --gres=gpu:-1
    refused: Requested node configuration is not available

  - name: "--gpus=0"
    header: |
      #SBATCH --gpus=0
    gave: {SLURM_GPUS: 0}

  - name: "--gpus=1.5"
    header: |
      #SBATCH --gpus=1.5
    refused: "Invalid Trackable RESource (TRES) specification"

  - name: "--gpus-per-node=1 -N2 --mem-per-gpu=1G --cpus-per-gpu=2 --ntasks-per-node=1"
    header: |
      #SBATCH --gpus-per-node=1 -N2 --mem-per-gpu=1G --cpus-per-gpu=2 --ntasks-per-node=1
    gave: {Mem: 1024, srun: [1, 1], SLURM_CPUS_ON_NODE: 2, SLURM_CPUS_PER_GPU: 2, SLURM_GPUS_ON_NODE: 1,
           SLURM_GPUS_PER_NODE: 1, SLURM_JOB_CPUS_PER_NODE: "2(x2)", SLURM_MEM_PER_GPU: 1024, SLURM_NNODES: 2,
           SLURM_NTASKS: 2, SLURM_NTASKS_PER_NODE: 1, SLURM_TASKS_PER_NODE: "1(x2)"}
