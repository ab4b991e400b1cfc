"""The running scheduler: all that lies between a watch and a write. Nothing else in the core reads a clock.

    Watcher (port)
      informer        hides other shards' work, drops what changes nothing, and records the rest as events
      state_store     folds each event into the ClusterState at once
      log_writer      makes the records durable, and survives a failing store
      planning_loop   asks the planner for decisions whenever the state changes
      dispatcher      records each decision and, once that is durable, hands it on:
        Bind            binder checks that it still holds, runs prebind (volumes, shared GPUs), and binds
        Evict           eviction evicts pods, or suspends their jobs
        Wait            reporting writes pod conditions and Events
    Executor (port)

Three more loops follow the state and not the decisions:

      job_reconciler  suspends and resumes jobs, lifts gates and writes companions. This is what carries out an Admit
      pod_reconciler  creates and deletes the plugins' own pods, such as those that ask an autoscaler for a GPU
      status_updater  writes the projectors' patches, such as the status of queues

Each write that is not a bind, an eviction, a scheduling condition or an Event goes through `writes.send`. What is
written comes back through the watches. `controller` wires the parts together, and runs them while this replica leads.
"""
