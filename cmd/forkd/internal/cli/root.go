// Package cli is the forkd command line.
package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/core/base/version"
)

// Exit statuses of forkd's own, beside those passed on from a guest's command.
const (
	exitFailure     = 1
	exitUsage       = 2
	exitOwnFailure  = 125
	exitNotFound    = 127
	exitInterrupted = 130
)

// passesOnStatus annotates a verb that exits as the guest's command did, where a 1 must be that command's.
const passesOnStatus = "passes-on-status"

func passingOnStatus(cmd *cobra.Command) *cobra.Command {
	cmd.Annotations = map[string]string{passesOnStatus: "true"}
	return cmd
}

// exitError ends forkd with a status. Its cause, if any, is printed.
type exitError struct {
	status int
	cause  error
}

func (e exitError) Error() string { return fmt.Sprint(e.cause) }

func usageError(format string, args ...any) error {
	return exitError{exitUsage, fmt.Errorf(format, args...)}
}

// Main runs the command line and returns its exit status.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the clean-up too

	understood := false
	root := newRoot()
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		understood = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	exit, explicit := errors.AsType[exitError](err)
	switch {
	case err == nil:
		return 0
	case ctx.Err() != nil:
		exit = exitError{exitInterrupted, errors.New("interrupted")}
	case !understood:
		exit = exitError{exitUsage, fmt.Errorf("%w\nSee `%s --help`", err, cmd.CommandPath())}
	case !explicit && cmd.Annotations[passesOnStatus] != "":
		exit = exitError{exitOwnFailure, err}
	case !explicit:
		exit = exitError{exitFailure, err}
	}
	if exit.cause != nil {
		note(plainText(exit.cause.Error()+nextStep(cmd, exit.cause), "\n"))
	}
	return exit.status
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:           "forkd",
		Short:         "Fork isolated microVMs from a warm parent",
		Version:       version.Version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	flags := root.PersistentFlags()
	flags.String("config", "", "configuration file (FORKD_CONFIG)")
	flags.String("data-dir", "", "data directory (FORKD_DATA_DIR)")
	flags.String("daemon-url", "", "the daemon to call, in place of a local one (FORKD_URL)")
	flags.String("daemon-token", "", "the token for the daemon (FORKD_TOKEN)")

	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title})
		for _, command := range commands {
			command.GroupID = title
			root.AddCommand(command)
		}
	}
	group(dailyGroup, passingOnStatus(runCommand()), forkCommand(), passingOnStatus(execCommand()), passingOnStatus(shellCommand()), evalCommand(),
		cpCommand(), lsCommand(), killCommand(), buildCommand(), imagesCommand(), uiCommand())
	group("Sandboxes", psCommand(), attachCommand(), inspectCommand(), logsCommand(), eventsCommand(), setCommand(), pauseCommand(), resumeCommand(), restartCommand())
	group("History", branchCommand(), rollbackCommand(), logCommand(), undoCommand())
	group("Exploring", exploreCommand(), adoptCommand(), diffCommand(), mergeCommand(), outboxCommand())
	group("Snapshots", snapshotCommand(), fromImageCommand(), buildLogCommand(), rmiCommand(), poolCommand(), packCommand(), unpackCommand(), pushCommand(), pullCommand())
	group("Storage", volumeCommand(), dfCommand(), pruneCommand(), gcCommand())
	group("Network", forwardCommand(), denialsCommand())
	group("Integrations", mcpCommand(), e2bCommand())
	group("Servers", tenantCommand(), capacityCommand(), nodesCommand(), drainCommand())
	group(hostGroup, append(hostCommands(), versionCommand())...)
	// The Rust forkd's verbs, which others here replace.
	for _, command := range []*cobra.Command{pingCommand(), snapshotDiffCommand(), snapshotInfoCommand(), snapshotCompactCommand(), workspaceCommand()} {
		command.Hidden = true
		root.AddCommand(command)
	}
	addHelp(root)
	completeNames(root)
	return root
}

func versionCommand() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Print forkd's version", Args: cobra.NoArgs, Run: func(*cobra.Command, []string) {
		fmt.Println("forkd", version.Version)
	}}
}
