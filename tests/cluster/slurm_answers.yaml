# What Slurm 22.05.8, with slurmdbd, gave for the nodes and jobs that test_as_slurm.py makes.
#
# status, out, error: its exit status, its output, and the first line of its errors.
# says: words that its error and Moorage's both have.
# differs: how Moorage's output differs. Each is a pattern in Slurm's, with what takes its place.
# status_here, why: Moorage's exit status, where that differs.
# fewer_fields: only the fields that Moorage has are compared.
differences:
  account:
    why: Moorage has no accounts.
    slurm: 'gpu       root'
    here: 'gpu           '
  unallocated:
    why: A job that has not run has no CPUs, as in later versions of Slurm.
    slurm: '[ \d]\d(?=    PENDING)|(?<=never {8}gpu {20}) 1'
    here: ' 0'
  canceller:
    why: Users have no numbers here.
    slurm: 'CANCELLED by 0'
    here: CANCELLED
  canceller-cut:
    why: The same, where the column cuts it short.
    slurm: 'CANCELLED\+'
    here: ' CANCELLED'
  uid:
    why: Users have no numbers here.
    slurm: 'root\(0\)'
    here: root
  ineligible:
    why: Slurm leaves out jobs that were never free to start. One who looks for a job should find it.
    slurm: '^3\n5\n7\n8\n([^$]*)'
    here: '3\n4\n5\n6\n7\n8\n9\n\g<1>12_[3-5%1]\n'
  steps:
    why: Steps leave no record.
    slurm: '^2.batch\n'
    here: ''
  billing:
    why: There are no billing weights.
    slurm: 'billing=\d+,'
    here: ''
  requested:
    why: Later versions of Slurm name and order it so.
    slurm: ' TRES=(\S*),billing=\d+'
    here: ' ReqTRES=\1'
  reason:
    why: It is squeue's reason. Slurm records only what a job waited for, and that not for Resources or Priority.
    slurm: 'None\nNone'
    here: 'NonZeroExitCode\nResources'
  planned-nodes:
    why: An expected start names no nodes.
    slurm: 'node-2   '
    here: '(null)   '
  scheduler:
    why: It is not Slurm's.
    slurm: 'sched/backfill'
    here: 'moorage/VERSION'
  hosts-sorted:
    why: Lists of hosts are always sorted. The order of --nodelist has no effect on where tasks run.
    slurm: '2,1'
    here: '1-2'
answers:
  - command: sacct -X -j1,2,3,4,5,6,7,8,9,10,11,12
    differs: [account, unallocated, canceller-cut]
    out: |2
      JobID           JobName  Partition    Account  AllocCPUS      State ExitCode 
      ------------ ---------- ---------- ---------- ---------- ---------- -------- 
      1                  done        gpu       root          1  COMPLETED      0:0 
      2                failed        gpu       root          1     FAILED      3:0 
      3            a-rather-+        gpu       root          1    TIMEOUT      0:0 
      4                 never        gpu       root          1 CANCELLED+      0:0 
      5               stopped        gpu       root          1 CANCELLED+      0:0 
      6                  held        gpu       root          1    PENDING      0:0 
      7                  pair        gpu       root          4    RUNNING      0:0 
      8                   big        gpu       root         16    PENDING      0:0 
      9                  next        gpu       root          1    PENDING      0:0 
      10                 full        gpu       root         16    RUNNING      0:0 
      11                small        gpu       root          1    RUNNING      0:0 
      12_0              sweep        gpu       root          1  COMPLETED      0:0 
      12_1              sweep        gpu       root          1     FAILED      3:0 
      12_2              sweep        gpu       root          1    RUNNING      0:0 
      12_[3-5%1]        sweep        gpu       root          1    PENDING      0:0 
  - command: sacct -X -nP -o jobid
    differs: [ineligible]
    out: |2
      1
      2
      3
      5
      7
      8
      10
      11
      12_0
      12_1
      12_2
  - command: sacct -j2 -nP -o jobid
    differs: [steps]
    out: |2
      2
      2.batch
  - command: sacct -X -P -j1,2,3,4,5,6,7,8,12 -o JobID,JobName,User,Partition,State,ExitCode,NodeList,NNodes,NCPUS,AllocNodes,ReqCPUS,ReqNodes,ReqMem,Timelimit
    differs: [canceller]
    out: |2
      JobID|JobName|User|Partition|State|ExitCode|NodeList|NNodes|NCPUS|AllocNodes|ReqCPUS|ReqNodes|ReqMem|Timelimit
      1|done|root|gpu|COMPLETED|0:0|node-1|1|1|1|1|1|1G|01:30:00
      2|failed|root|gpu|FAILED|3:0|node-1|1|1|1|1|1|1G|01:30:00
      3|a-rather-long-name|root|gpu|TIMEOUT|0:0|node-1|1|1|1|1|1|1G|00:01:00
      4|never|root|gpu|CANCELLED by 0|0:0|None assigned|1|1|0|1|1|1G|01:30:00
      5|stopped|root|gpu|CANCELLED by 0|0:0|node-1|1|1|1|1|1|1G|01:30:00
      6|held|root|gpu|PENDING|0:0|None assigned|1|1|0|1|1|1G|01:30:00
      7|pair|root|gpu|RUNNING|0:0|node-[1-2]|2|4|2|4|2|2G|01:30:00
      8|big|root|gpu|PENDING|0:0|None assigned|1|16|0|16|1|1G|01:30:00
      12_0|sweep|root|gpu|COMPLETED|0:0|node-1|1|1|1|1|1|1G|01:30:00
      12_1|sweep|root|gpu|FAILED|3:0|node-1|1|1|1|1|1|1G|01:30:00
      12_2|sweep|root|gpu|RUNNING|0:0|node-1|1|1|1|1|1|1G|01:30:00
      12_[3-5%1]|sweep|root|gpu|PENDING|0:0|None assigned|1|1|0|1|1|1G|01:30:00
  - command: sacct -X -P -j1,3,4,5,7,8 -o JobID,ReqTRES,AllocTRES,Submit,Start,End,Elapsed
    differs: [billing]
    out: |2
      JobID|ReqTRES|AllocTRES|Submit|Start|End|Elapsed
      1|billing=1,cpu=1,mem=1G,node=1|billing=1,cpu=1,mem=1G,node=1|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T06:31:08|00:00:00
      3|billing=1,cpu=1,mem=1G,node=1|billing=1,cpu=1,mem=1G,node=1|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T06:32:08|00:01:00
      4|billing=1,cpu=1,mem=1G,node=1||2027-01-01T06:31:08|None|2027-01-01T06:31:13|00:00:00
      5|billing=1,cpu=1,mem=1G,node=1|billing=1,cpu=1,mem=1G,node=1|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T06:31:13|00:00:05
      7|billing=4,cpu=4,mem=2G,node=2|billing=4,cpu=4,mem=2G,node=2|2027-01-01T06:31:08|2027-01-01T06:31:08|Unknown|00:01:46
      8|billing=16,cpu=16,mem=1G,node=1||2027-01-01T06:31:08|Unknown|Unknown|00:00:00
  - command: sacct -X -j7 -o JobIDRaw,User,NodeList,NNodes,NCPUS,AllocNodes,ReqCPUS,ReqNodes,ReqMem,Timelimit,Reason,Submit,End,MaxRSS,NTasks
    out: |2
      JobIDRaw          User        NodeList   NNodes      NCPUS AllocNodes  ReqCPUS ReqNodes     ReqMem  Timelimit                 Reason              Submit                 End     MaxRSS   NTasks 
      ------------ --------- --------------- -------- ---------- ---------- -------- -------- ---------- ---------- ---------------------- ------------------- ------------------- ---------- -------- 
      7                 root      node-[1-2]        2          4          2        4        2         2G   01:30:00                   None 2027-01-01T06:31:08             Unknown                     
  - command: sacct -X -nP -j2,8 -o Reason
    differs: [reason]
    out: |2
      None
      None
  - command: sacct -X -bp -j2,12_1
    out: |2
      JobID|State|ExitCode|
      2|FAILED|3:0|
      12_1|FAILED|3:0|
  - command: sacct -X -j3 -o jobname%20,state%-10,jobid%5
    out: |2
                   JobName State      JobID 
      -------------------- ---------- ----- 
        a-rather-long-name TIMEOUT        3 
  - command: sacct -X -nP --delimiter=, -o jobid,state -s R
    out: |2
      7,RUNNING
      10,RUNNING
      11,RUNNING
      12_2,RUNNING
  - command: sacct -X -nP -o jobid -s CA,TO -S now-1hour -E now
    out: |2
      3
      4
      5
  - command: sacct -X -nP -o jobid --name=done,pair
    out: |2
      1
      7
  - command: sacct -X -j99
    out: |2
      JobID           JobName  Partition    Account  AllocCPUS      State ExitCode 
      ------------ ---------- ---------- ---------- ---------- ---------- -------- 
  - command: sacct -o Colour
    status: 1
    error: "sacct: error: Invalid field requested: \"Colour\""
    says: "Invalid field requested"
  - command: sacct -jx
    status: 1
    error: "sacct: fatal: Bad job/step specified: x"
  - command: sacct -S soon
    status: 1
    error: "Invalid time specification (pos=0): soon"
  - command: squeue
    out: |2
                   JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)
                       8       gpu      big     root PD       0:00      1 (Resources)
                       9       gpu     next     root PD       0:00      1 (Dependency)
              12_[3-5%1]       gpu    sweep     root PD       0:00      1 (JobArrayTaskLimit)
                       6       gpu     held     root PD       0:00      1 (JobHeldUser)
                       7       gpu     pair     root  R       1:47      2 node-[1-2]
                      10       gpu     full     root  R       1:47      1 node-3
                      11       gpu    small     root  R       1:47      1 node-4
                    12_2       gpu    sweep     root  R       1:46      1 node-1
  - command: squeue -tall
    out: |2
                   JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)
                       4       gpu    never     root CA       0:00      1 
                       5       gpu  stopped     root CA       0:05      1 node-1
                       1       gpu     done     root CD       0:00      1 node-1
                    12_0       gpu    sweep     root CD       0:00      1 node-1
                       2       gpu   failed     root  F       0:00      1 (NonZeroExitCode)
                    12_1       gpu    sweep     root  F       0:01      1 (NonZeroExitCode)
                       8       gpu      big     root PD       0:00      1 (Resources)
                       9       gpu     next     root PD       0:00      1 (Dependency)
              12_[3-5%1]       gpu    sweep     root PD       0:00      1 (JobArrayTaskLimit)
                       6       gpu     held     root PD       0:00      1 (JobHeldUser)
                       7       gpu     pair     root  R       1:47      2 node-[1-2]
                      10       gpu     full     root  R       1:47      1 node-3
                      11       gpu    small     root  R       1:47      1 node-4
                    12_2       gpu    sweep     root  R       1:46      1 node-1
                       3       gpu a-rather     root TO       1:00      1 (TimeLimit)
  - command: squeue -l -j7
    out: |2
      Fri Jan 01 06:32:55 2027
                   JOBID PARTITION     NAME     USER    STATE       TIME TIME_LIMI  NODES NODELIST(REASON)
                       7       gpu     pair     root  RUNNING       1:47   1:30:00      2 node-[1-2]
  - command: squeue --start
    differs: [planned-nodes]
    out: |2
                   JOBID PARTITION     NAME     USER ST          START_TIME  NODES SCHEDNODES           NODELIST(REASON)
                       8       gpu      big     root PD 2027-01-01T08:01:09      1 node-2               (Resources)
                       6       gpu     held     root PD                 N/A      1 (null)               (JobHeldUser)
                       9       gpu     next     root PD                 N/A      1 (null)               (Dependency)
              12_[3-5%1]       gpu    sweep     root PD                 N/A      1 (null)               (JobArrayTaskLimit)
  - command: squeue -h -j8 -o '%S %e' --start
    out: |2
      2027-01-01T08:01:09 2027-01-01T09:31:09
  - command: squeue -r -h -j12
    out: |2
                    12_3       gpu    sweep     root PD       0:00      1 (JobArrayTaskLimit)
                    12_4       gpu    sweep     root PD       0:00      1 (JobArrayTaskLimit)
                    12_5       gpu    sweep     root PD       0:00      1 (JobArrayTaskLimit)
                    12_2       gpu    sweep     root  R       1:46      1 node-1
  - command: squeue -tall -j1,2,5,6,7 -o '%i|%A|%F|%K|%j|%u|%P|%t|%T|%r|%R|%N|%B|%C|%D|%m|%b|%l|%M|%V|%S|%e|%Y'
    out: |2
      JOBID|JOBID|ARRAY_JOB_ID|ARRAY_TASK_ID|NAME|USER|PARTITION|ST|STATE|REASON|NODELIST(REASON)|NODELIST|EXEC_HOST|CPUS|NODES|MIN_MEMORY|TRES_PER_NODE|TIME_LIMIT|TIME|SUBMIT_TIME|START_TIME|END_TIME|SCHEDNODES
      5|5|5|N/A|stopped|root|gpu|CA|CANCELLED|None|node-1|node-1|node-1|1|1|1G|N/A|1:30:00|0:05|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T06:31:13|(null)
      1|1|1|N/A|done|root|gpu|CD|COMPLETED|None|node-1|node-1|node-1|1|1|1G|N/A|1:30:00|0:00|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T06:31:08|(null)
      2|2|2|N/A|failed|root|gpu|F|FAILED|NonZeroExitCode|(NonZeroExitCode)|node-1|node-1|1|1|1G|N/A|1:30:00|0:00|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T06:31:08|(null)
      6|6|6|N/A|held|root|gpu|PD|PENDING|JobHeldUser|(JobHeldUser)||n/a|1|1|1G|N/A|1:30:00|0:00|2027-01-01T06:31:08|N/A|N/A|(null)
      7|7|7|N/A|pair|root|gpu|R|RUNNING|None|node-[1-2]|node-[1-2]|node-1|4|2|1G|N/A|1:30:00|1:47|2027-01-01T06:31:08|2027-01-01T06:31:08|2027-01-01T08:01:08|(null)
  - command: squeue -h -tall -j12 -o '%i|%A|%F|%K'
    out: |2
      12_0|13|12|0
      12_1|14|12|1
      12_[3-5%1]|12|12|3-5%1
      12_2|15|12|2
  - command: squeue -j1
    out: |2
                   JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)
  - command: squeue -j99
    status: 1
    error: "slurm_load_jobs error: Invalid job id specified"
    says: "Invalid job id specified"
  - command: squeue -h -j7,99
    out: |2
                       7       gpu     pair     root  R       1:47      2 node-[1-2]
  - command: squeue -t soon
    status: 1
    error: "squeue: error: Invalid job state specified: soon"
  - command: sinfo -p gpu
    out: |2
      PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST
      gpu          up 2-00:00:00      1   drng node-4
      gpu          up 2-00:00:00      1  drain node-5
      gpu          up 2-00:00:00      2    mix node-[1-2]
      gpu          up 2-00:00:00      1  alloc node-3
      gpu          up 2-00:00:00      1   idle node-7
      gpu          up 2-00:00:00      1   down node-6
  - command: sinfo -p gpu -s
    out: |2
      PARTITION AVAIL  TIMELIMIT   NODES(A/I/O/T) NODELIST
      gpu          up 2-00:00:00          4/1/2/7 node-[1-7]
  - command: sinfo -p gpu -N
    out: |2
      NODELIST   NODES PARTITION STATE 
      node-1         1       gpu mix   
      node-2         1       gpu mix   
      node-3         1       gpu alloc 
      node-4         1       gpu drng  
      node-5         1       gpu drain 
      node-6         1       gpu down  
      node-7         1       gpu idle  
  - command: sinfo -p gpu -o '%R|%a|%l|%D|%F|%C|%c|%m|%G'
    out: |2
      PARTITION|AVAIL|TIMELIMIT|NODES|NODES(A/I/O/T)|CPUS(A/I/O/T)|CPUS|MEMORY|GRES
      gpu|up|2-00:00:00|7|4/1/2/7|22/43/47/112|16|8192|(null)
  - command: sinfo -p gpu -N -o '%N|%T|%C'
    out: |2
      NODELIST|STATE|CPUS(A/I/O/T)
      node-1|mixed|3/13/0/16
      node-2|mixed|2/14/0/16
      node-3|allocated|16/0/0/16
      node-4|draining|1/0/15/16
      node-5|drained|0/0/16/16
      node-6|down|0/0/16/16
      node-7|idle|0/16/0/16
  - command: sinfo -p gpu -h -o %N -t idle
    out: |2
      node-[5,7]
  - command: sinfo -p gpu -h -o %N -t drain
    out: |2
      node-[4-5]
  - command: sinfo -p gpu -h -o %N -t drained
    out: |2
      node-5
  - command: sinfo -p gpu -h -o %N -t draining
    out: |2
      node-4
  - command: sinfo -p gpu -h -o %N -t down
    out: |2
      node-6
  - command: sinfo -p gpu -h -o %N -t alloc
    out: |2
      node-[1-4]
  - command: sinfo -p gpu -h -o %N -t mix
    out: |2
      node-[1-2]
  - command: sinfo -p nowhere
    out: |2
      PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST
  - command: scontrol -o show job 7
    differs: [uid, requested]
    fewer_fields: true
    out: |2
      JobId=7 JobName=pair UserId=root(0) GroupId=root(0) MCS_label=N/A Priority=4294901754 Nice=0 Account=root QOS=normal JobState=RUNNING Reason=None Dependency=(null) Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0 RunTime=00:01:48 TimeLimit=01:30:00 TimeMin=N/A SubmitTime=2027-01-01T06:31:08 EligibleTime=2027-01-01T06:31:08 AccrueTime=2027-01-01T06:31:08 StartTime=2027-01-01T06:31:08 EndTime=2027-01-01T08:01:08 Deadline=N/A SuspendTime=None SecsPreSuspend=0 LastSchedEval=2027-01-01T06:31:08 Scheduler=Backfill Partition=gpu ReqNodeList=node-[1-2] ExcNodeList=(null) NodeList=node-[1-2] BatchHost=node-1 NumNodes=2 NumCPUs=4 NumTasks=2 CPUs/Task=2 ReqB:S:C:T=0:0:*:* TRES=cpu=4,mem=2G,node=2,billing=4 Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=* MinCPUsNode=2 MinMemoryNode=1G MinTmpDiskNode=0 Features=(null) DelayBoot=00:00:00 OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null) Command=/work/train.sh sleep 9999 WorkDir=/work StdErr=/dev/null StdIn=/dev/null StdOut=/dev/null Power= 
  - command: scontrol -o show job 6
    differs: [uid, requested]
    fewer_fields: true
    out: |2
      JobId=6 JobName=held UserId=root(0) GroupId=root(0) MCS_label=N/A Priority=0 Nice=0 Account=root QOS=normal JobState=PENDING Reason=JobHeldUser Dependency=(null) Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0 RunTime=00:00:00 TimeLimit=01:30:00 TimeMin=N/A SubmitTime=2027-01-01T06:31:08 EligibleTime=Unknown AccrueTime=Unknown StartTime=Unknown EndTime=Unknown Deadline=N/A SuspendTime=None SecsPreSuspend=0 LastSchedEval=2027-01-01T06:31:08 Scheduler=Main Partition=gpu ReqNodeList=(null) ExcNodeList=(null) NodeList= NumNodes=1 NumCPUs=1 NumTasks=1 CPUs/Task=1 ReqB:S:C:T=0:0:*:* TRES=cpu=1,mem=1G,node=1,billing=1 Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=* MinCPUsNode=1 MinMemoryNode=1G MinTmpDiskNode=0 Features=(null) DelayBoot=00:00:00 OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null) Command=/work/train.sh true WorkDir=/work StdErr=/dev/null StdIn=/dev/null StdOut=/dev/null Power= 
  - command: scontrol -o show job 2
    differs: [uid, requested]
    fewer_fields: true
    out: |2
      JobId=2 JobName=failed UserId=root(0) GroupId=root(0) MCS_label=N/A Priority=4294901758 Nice=0 Account=root QOS=normal JobState=FAILED Reason=NonZeroExitCode Dependency=(null) Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=3:0 RunTime=00:00:00 TimeLimit=01:30:00 TimeMin=N/A SubmitTime=2027-01-01T06:31:08 EligibleTime=2027-01-01T06:31:08 AccrueTime=2027-01-01T06:31:08 StartTime=2027-01-01T06:31:08 EndTime=2027-01-01T06:31:08 Deadline=N/A SuspendTime=None SecsPreSuspend=0 LastSchedEval=2027-01-01T06:31:08 Scheduler=Backfill Partition=gpu ReqNodeList=node-1 ExcNodeList=(null) NodeList=node-1 BatchHost=node-1 NumNodes=1 NumCPUs=1 NumTasks=1 CPUs/Task=1 ReqB:S:C:T=0:0:*:* TRES=cpu=1,mem=1G,node=1,billing=1 Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=* MinCPUsNode=1 MinMemoryNode=1G MinTmpDiskNode=0 Features=(null) DelayBoot=00:00:00 OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null) Command=/work/train.sh exit 3 WorkDir=/work StdErr=/dev/null StdIn=/dev/null StdOut=/dev/null Power= 
  - command: scontrol -o show job 12_1
    differs: [uid, requested]
    fewer_fields: true
    out: |2
      JobId=14 ArrayJobId=12 ArrayTaskId=1 ArrayTaskThrottle=1 JobName=sweep UserId=root(0) GroupId=root(0) MCS_label=N/A Priority=4294901749 Nice=0 Account=root QOS=normal JobState=FAILED Reason=NonZeroExitCode Dependency=(null) Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=3:0 RunTime=00:00:01 TimeLimit=01:30:00 TimeMin=N/A SubmitTime=2027-01-01T06:31:08 EligibleTime=2027-01-01T06:31:08 AccrueTime=2027-01-01T06:31:08 StartTime=2027-01-01T06:31:08 EndTime=2027-01-01T06:31:09 Deadline=N/A SuspendTime=None SecsPreSuspend=0 LastSchedEval=2027-01-01T06:31:08 Scheduler=Main Partition=gpu ReqNodeList=node-1 ExcNodeList=(null) NodeList=node-1 BatchHost=node-1 NumNodes=1 NumCPUs=1 NumTasks=1 CPUs/Task=1 ReqB:S:C:T=0:0:*:* TRES=cpu=1,mem=1G,node=1,billing=1 Socks/Node=* NtasksPerN:B:S:C=0:0:*:* CoreSpec=* MinCPUsNode=1 MinMemoryNode=1G MinTmpDiskNode=0 Features=(null) DelayBoot=00:00:00 OverSubscribe=OK Contiguous=0 Licenses=(null) Network=(null) Command=/work/train.sh case $SLURM_ARRAY_TASK_ID in 0) ;; 1) exit 3;; *) sleep 9999;; esac WorkDir=/work StdErr=/dev/null StdIn=/dev/null StdOut=/dev/null Power= 
  - command: scontrol show job 99
    status: 1
    error: "slurm_load_jobs error: Invalid job id specified"
    says: "Invalid job id specified"
  - command: scontrol show config
    differs: [scheduler]
    out: |2
      Configuration data as of 2027-01-01T06:32:56
      ClusterName             = moorage
      MaxArraySize            = 100000
      MinJobAge               = 1209600 sec
      SchedulerType           = sched/backfill
  - command: scontrol show hostlist node-2,node-1
    differs: [hosts-sorted]
    out: |2
      node-[2,1]
  - command: scontrol show hostlistsorted node-2,node-1
    out: |2
      node-[1-2]
  - command: scontrol show hostnames node-[1-2]
    out: |2
      node-1
      node-2
  - command: scontrol hold 1
    status: 1
    error: "Job has already finished for job 1"
    says: "has already finished"
  - command: scontrol release 1
    status: 1
    error: "Job has already finished for job 1"
    says: "has already finished"
  - command: scontrol hold 99
    status: 1
    error: "Invalid job id specified for job 99"
    says: "Invalid job id specified"
  - command: scontrol release 99
    status: 1
    error: "Invalid job id specified for job 99"
    says: "Invalid job id specified"
  - command: scontrol hold x
    status: 1
    error: "Invalid job id specified for job x"
  - command: scontrol hold 7
  - command: scontrol release 7
  - command: scontrol hold 6
  - command: scontrol requeue 99
    status: 1
    error: "Invalid job id specified for job 99"
    says: "Invalid job id specified"
  - command: scontrol requeue 6
    status: 1
    error: "Job is pending execution for job 6"
    says: "Job is pending execution"
  - command: scancel 1
  - command: scancel 4
  - command: scancel 12_0
  - command: scancel 99
    status_here: 1
    why: "An ended job is known for two weeks, so an unknown id is a mistake, or in another namespace, where it still runs."
  - command: scancel 12_9
    status_here: 1
    why: "An ended job is known for two weeks, so an unknown id is a mistake, or in another namespace, where it still runs."
  - command: scancel x
    status: 1
    error: "scancel: error: Invalid job id x"
  - command: scancel
    status: 1
    error: "scancel: error: No job identification provided"
    status_here: 2
    why: "That is the status of every mistake in the use of moorage."
  - command: scancel --name=nothing
  - command: scancel --signal=USR1 99
    status: 1
    error: "scancel: error: Kill job error on job id 99: Invalid job id specified"
    says: "Invalid job id specified"
  - command: scancel --signal=USR1 1
    status: 1
    error: "scancel: error: Kill job error on job id 1: Invalid job id specified"
  - command: scancel --signal=NOPE 7
    status: 1
    error: "Unknown job signal: NOPE"
    status_here: 2
    why: "That is the status of every mistake in the use of moorage."
  - command: scontrol requeue 2
    status_here: 1
    why: "Kubernetes never starts a finished Job again."
