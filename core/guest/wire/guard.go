package wire

// Guarded returns the Start to send. Work that older agents would misread moves to a field that they refuse.
func (x *Start) Guarded() *Start {
	switch {
	case x.GetCommand().GetService() != "" || x.GetCommand().GetSession() != "":
		x.Work = &Start_GuardedCommand{GuardedCommand: x.GetCommand()}
	case x.GetFile().GetService() != "":
		x.Work = &Start_GuardedFile{GuardedFile: x.GetFile()}
	case x.GetAsValue():
		x.Work = &Start_GuardedCode{GuardedCode: x.GetCode()}
	}
	return x
}

// Unguarded is the reverse of Guarded.
func (x *Start) Unguarded() *Start {
	switch work := x.GetWork().(type) {
	case *Start_GuardedCommand:
		x.Work = &Start_Command{Command: work.GuardedCommand}
	case *Start_GuardedFile:
		x.Work = &Start_File{File: work.GuardedFile}
	case *Start_GuardedCode:
		x.Work = &Start_Code{Code: work.GuardedCode}
	}
	return x
}
